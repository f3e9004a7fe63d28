"""Who takes the turns: a model, a script, or chance."""

import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from rolltree.chat.replies import Action, Reply, ToolCall
from rolltree.chat.transcript import Transcript
from rolltree.engines.protocol import Engine, OneOf, Request, Restriction
from rolltree.episodes.record import Origin, Span
from rolltree.errors import InputError


@dataclass(frozen=True)
class Situation:
    episode_id: str
    transcript: Transcript
    seed: int
    max_new_tokens: int
    expert: Callable[[], Awaitable[Action]]
    legal_actions: Sequence[Action] | None = None

    def tokens_of(self, action: Action) -> tuple[int, ...]:
        return self.transcript.chat.write(Reply.of(action).message())


class Actor(Protocol):
    def serving(self, episode_id: str) -> AbstractContextManager[None]: ...

    async def act(self, situation: Situation) -> tuple[Span, ...]: ...


@dataclass(frozen=True)
class ModelActor:
    engine: Engine
    temperature: float
    legal_actions_only: bool = False
    min_new_tokens: int = 0

    def serving(self, episode_id: str) -> AbstractContextManager[None]:
        return self.engine.serving(episode_id)

    async def act(self, situation: Situation) -> tuple[Span, ...]:
        grammar = situation.transcript.chat.grammar
        restriction: Restriction | None = grammar if self.legal_actions_only else None
        if self.legal_actions_only and situation.legal_actions:
            turns = [situation.tokens_of(action) for action in situation.legal_actions]
            if (longest := max(map(len, turns))) > situation.max_new_tokens:
                raise InputError(
                    f"rollout.max_new_tokens is {situation.max_new_tokens}, "
                    f"and a legal action takes {longest} tokens."
                )
            restriction = OneOf(turns)
        request = Request(
            situation.episode_id,
            situation.transcript.session.spans,
            situation.seed,
            self.temperature,
            situation.max_new_tokens,
            self.min_new_tokens,
            restriction,
        )
        return await self.engine.generate(request)


class ScriptedActor:
    def serving(self, episode_id: str) -> AbstractContextManager[None]:
        return nullcontext()

    async def act(self, situation: Situation) -> tuple[Span, ...]:
        tokens = situation.tokens_of(await self.choose(situation))
        return (Span(Origin.DEMONSTRATED, tokens[: situation.max_new_tokens]),)

    async def choose(self, situation: Situation) -> Action:
        return await situation.expert()


class RandomActor(ScriptedActor):
    async def choose(self, situation: Situation) -> Action:
        if robot := situation.transcript.chat.robot:
            return robot.random_reply(situation.seed)
        functions = [tool["function"] for tool in situation.transcript.tools]
        actions = situation.legal_actions or [
            ToolCall(f["name"]) for f in functions if not f.get("parameters", {}).get("required")
        ]
        if not actions:
            raise InputError(
                "a random policy needs legal actions, or tools without arguments; "
                "this environment has neither."
            )
        return random.Random(situation.seed).choice(actions)
