"""Documents, and BM25 over them."""

import textwrap
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import bm25s
import numpy as np

from rolltree.datasets import open_table
from rolltree.datasets.text import read_text
from rolltree.errors import InputError

PAGE_CHARACTERS = 4000
_TITLES = ("title", "id", "name")
_TEXTS = ("text", "paragraph_text", "contents", "content", "body")
_loading = threading.Lock()


class Corpus:
    """Paragraphs with one title are one document. A long one is split into "Title (2)" and on."""

    def __init__(self, paragraphs: Iterable[tuple[str, str]]) -> None:
        by_title = defaultdict(list)
        for title, text in paragraphs:
            by_title[" ".join(title.split())].append(text.strip())
        self.pages = {
            title if number == 1 else f"{title} ({number})": page
            for title, texts in by_title.items()
            for number, page in enumerate(_pages("\n".join(dict.fromkeys(texts))), 1)
        }
        self._titles = list(self.pages)
        self._folded = {title.casefold(): title for title in self.pages}
        words = _words([f"{title} {text}" for title, text in self.pages.items()])
        if not any(words):
            raise InputError("the corpus has no words to search.")
        self._index = bm25s.BM25()
        self._index.index(words, show_progress=False)

    def search(self, query: str, count: int) -> list[str]:
        words = _words([query])[0]
        if not words:
            return []
        scores = self._index.get_scores(words)
        found = np.flatnonzero(scores > 0)
        return [self._titles[i] for i in found[np.argsort(-scores[found], kind="stable")[:count]]]

    def read(self, title: str) -> str | None:
        title = " ".join(title.split())
        return self.pages.get(title) or self.pages.get(self._folded.get(title.casefold(), ""))


def open_corpus(path: str) -> Corpus:
    """A table of titles and texts, or a folder of text and Markdown. It is indexed once."""
    with _loading:
        return _open_corpus(path)


def paragraphs_of(columns: Mapping[str, Any]) -> tuple[list[tuple[str, str]], list[str]]:
    """A MuSiQue or HotpotQA question's own paragraphs, and the titles that support its answer."""
    if paragraphs := columns.get("paragraphs"):
        steps = columns.get("question_decomposition") or ()
        order = [step.get("paragraph_support_idx") for step in steps]
        needed = [p for p in paragraphs if p.get("is_supporting")]
        needed.sort(key=lambda p: order.index(p.get("idx")) if p.get("idx") in order else 0)
        texts = [(p["title"], p.get("paragraph_text") or p["text"]) for p in paragraphs]
        return texts, [p["title"] for p in needed]
    context, facts = columns["context"], columns.get("supporting_facts") or ()
    # Hugging Face keeps HotpotQA by column, and the original files by row.
    if isinstance(context, Mapping):
        context = zip(context["title"], context["sentences"], strict=True)
    titles = facts["title"] if isinstance(facts, Mapping) else [title for title, _ in facts]
    return [(title, " ".join(map(str.strip, lines))) for title, lines in context], titles


@lru_cache(maxsize=2)
def _open_corpus(path: str) -> Corpus:
    if (folder := Path(path)).is_dir():
        files = sorted(folder.rglob("*"))
        texts = [
            f for f in files if f.suffix.lower() in (".txt", ".md", ".markdown") and f.is_file()
        ]
        if not texts:
            raise InputError(f"{path}: has no .txt or .md files.")
        return Corpus(
            (f.relative_to(folder).with_suffix("").as_posix(), read_text(f)) for f in texts
        )
    table = open_table(path)
    title, text = (next(filter(None, map(table.find, names)), None) for names in (_TITLES, _TEXTS))
    if text is None:
        found = ", ".join(table.columns) or "no rows"
        raise InputError(f"{path}: no column named {' or '.join(_TEXTS)}; found {found}.")
    bodies = table.column(text)
    titles = table.column(title) if title else [None] * len(bodies)
    for index, body in enumerate(bodies):
        if not isinstance(body, str) or not body.strip():
            raise InputError(f"{table.where(index)}: the document's {text} is empty, or no string.")
    named = (f"Document {i + 1}" if name is None else str(name) for i, name in enumerate(titles))
    return Corpus(zip(named, bodies, strict=True))


def _pages(text: str) -> Iterator[str]:
    page = ""
    for line in text.splitlines():
        for piece in (
            textwrap.wrap(line, PAGE_CHARACTERS) if len(line) > PAGE_CHARACTERS else [line]
        ):
            if page and len(page) + len(piece) > PAGE_CHARACTERS:
                yield page.strip()
                page = ""
            page += piece + "\n"
    if page.strip():
        yield page.strip()


def _words(texts: list[str]) -> list[list[str]]:
    return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)
