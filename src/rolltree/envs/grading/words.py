"""Exact match and F1 over words, normalised as SQuAD does."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation + "\u2018\u2019\u201c\u201d\u2013\u3002")
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def exact_match(prediction: str, answer: str | Sequence[str]) -> float:
    """1 if the prediction is an accepted answer but for case, punctuation and articles, else 0."""
    return float(any(said == wanted for said, wanted in _word_lists(prediction, answer)))


def f1(prediction: str, answer: str | Sequence[str]) -> float:
    """The F1 of the prediction's words against the nearest accepted answer's."""
    return max(
        (
            2 * (Counter(said) & Counter(wanted)).total() / (len(said) + len(wanted))
            for said, wanted in _word_lists(prediction, answer)
            if wanted
        ),
        default=exact_match(prediction, answer),
    )


def _word_lists(
    prediction: str, answer: str | Sequence[str]
) -> Iterator[tuple[list[str], list[str]]]:
    for accepted in [answer] if isinstance(answer, str) else answer:
        # SQuAD leaves nothing of the answer "A" or "+", so an empty reply would match it.
        for said, wanted in zip(_stages(prediction), _stages(accepted), strict=True):
            if wanted or not accepted.strip():
                yield said, wanted
                break


def _stages(text: str) -> list[list[str]]:
    """The text's words, most normalised first."""
    lower = unicodedata.normalize("NFC", text).lower()
    bare = lower.translate(_PUNCTUATION)
    return [_ARTICLES.sub(" ", bare).split(), bare.split(), lower.split()]
