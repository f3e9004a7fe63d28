import textwrap
from typing import Annotated, Any

from pydantic import Field

from rolltree.envs import Action, Observation, Task, ToolCall
from rolltree.envs.grading import exact_match, f1
from rolltree.envs.research.corpus import Corpus, open_corpus, paragraphs_of
from rolltree.envs.research.generated import generate
from rolltree.episodes.record import text_of
from rolltree.errors import InputError, describe


def _tool(name: str, argument: str, about: str) -> dict[str, Any]:
    parameters = {"properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"name": name, "description": about, "parameters": {"type": "object", **parameters}}


class Research:
    """Half the reward is exact match, and half F1. A turn without a call is taken as the answer."""

    system_prompt = "Find the answer in the documents."
    tools = (
        _tool("search", "query", "Find documents."),
        _tool("read", "title", "Read one."),
        _tool("answer", "text", "Give the final answer."),
    )

    def __init__(
        self,
        corpus: str | None = None,
        results: Annotated[int, Field(ge=1, le=1000)] = 3,
        snippet_characters: Annotated[int, Field(ge=0)] = 160,
    ) -> None:
        self._own = open_corpus(corpus) if corpus else None
        self._results, self._snippet = results, snippet_characters

    async def reset(self, seed: int, task: Task | None) -> Observation:
        self._found: list[str] = []
        self._steps = 0
        if task is None:
            if self._own:
                raise InputError("env.corpus needs questions about it, as env.data.")
            world = generate(seed)
            self._corpus, self._supporting = Corpus(world.documents), world.supporting
            self._question, self._answers = world.question, [world.answer]
            return Observation(world.question)
        if task.answer is None:
            raise InputError(f"{task.where}: no answer. Name its column as env.columns.answer.")
        self._question = text_of(task.messages[-1]["content"])
        self._answers = [task.answer] if isinstance(task.answer, str) else list(task.answer)
        try:
            paragraphs, self._supporting = paragraphs_of(task.columns)
            self._corpus = self._own or Corpus(paragraphs)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            if self._own is None:
                raise InputError(
                    f"{task.where}: no MuSiQue `paragraphs` or HotpotQA `context` to search "
                    f"({describe(error)}). Give the documents as env.corpus."
                ) from error
            self._corpus, self._supporting = self._own, []
        return Observation()

    async def step(self, action: Action) -> Observation:
        self._steps += 1
        if isinstance(action, str) or action.name == "answer":
            said = action if isinstance(action, str) else action.arguments["text"]
            exact = exact_match(said, self._answers)
            parts = {"exact": exact / 2, "f1": f1(said, self._answers) / 2}
            return Observation(reward_breakdown=parts, terminated=True, success=bool(exact))
        if action.name == "read":
            page = self._corpus.read(action.arguments["title"])
            return Observation(page or "No document has this title. Use search to find titles.")
        self._found = self._corpus.search(action.arguments["query"], self._results)
        return Observation("\n".join(map(self._listing, self._found)) or "Nothing found.")

    async def expert(self) -> Action:
        """Knows the answer. Looks up each supporting title in turn, or else the question."""
        queries = list(dict.fromkeys(self._supporting)) or [self._question]
        hop, searched = divmod(self._steps, 2)
        if hop < len(queries) and not searched:
            return ToolCall("search", {"query": queries[hop]})
        if hop < len(queries) and (self._supporting or self._found):
            return ToolCall("read", {"title": queries[hop] if self._supporting else self._found[0]})
        return ToolCall("answer", {"text": self._answers[0]})

    def _listing(self, title: str) -> str:
        if not self._snippet:
            return title
        start = textwrap.shorten(self._corpus.pages[title], self._snippet + 4, placeholder=" ...")
        return f"{title}: {start}"
