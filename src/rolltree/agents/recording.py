"""The model's side of one agent's episode: each request is sampled, recorded and counted."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count, islice

from rolltree.agents.history import Prompt, TurnIndex
from rolltree.agents.protocol import (
    CONTEXT_TOO_LONG,
    ApiChoice,
    ApiError,
    ApiReply,
    Listener,
    Query,
    Started,
)
from rolltree.agents.sampling import (
    SampledTurn,
    checked_context,
    load_images,
    read_turn,
    sample_turn,
)
from rolltree.chat.replies import Action
from rolltree.chat.transcript import Transcript
from rolltree.engines.protocol import Request
from rolltree.envs import Observation
from rolltree.episodes.record import FinishReason, Span
from rolltree.rollout.recorder import Rollout
from rolltree.rollout.runner import DEFAULT_MAX_TURNS, RolloutSetup
from rolltree.rollout.samplers import ModelSampler, TurnInput, TurnSampler
from rolltree.rollout.schedule import derive_seed

_SPARE_SIDE_REQUESTS = 8


class RecordingResponder:
    def __init__(
        self,
        setup: RolloutSetup,
        sampler: TurnSampler,
        rollout: Rollout,
        expert: Callable[[Query], Awaitable[Action]],
    ) -> None:
        self._setup, self._sampler, self._id, self._seed = (
            setup,
            sampler,
            rollout.id,
            rollout.group.seed,
        )
        self._expert, self._index, self.counts = expert, TurnIndex(rollout.recorder), rollout.counts
        self._turns_left = self._max_turns = setup.rollout.max_turns or DEFAULT_MAX_TURNS
        self._idle = asyncio.Event()
        self._idle.set()
        self.limit: FinishReason | None = None
        """The limit of the run that the latest request ran into."""
        self.refusal: str | None = None
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """An error on our side, which the agent is not to blame for and cannot mend."""
        self._idle_since = time.monotonic()
        self._requests: set[asyncio.Task[object] | None] = set()
        self._lanes: set[int] = set()
        self._seeds = {"turn": count(), "side": count()}
        self._side_requests_left = self._max_turns + _SPARE_SIDE_REQUESTS
        self._side_turns: list[tuple[Prompt, Query, tuple[Span, ...]]] | None = []
        """None once the agent has made a request for its task."""
        self._refused = self._under_way = 0
        self._over = False
        # A deterministic batch waits for one turn from each episode.
        self._one_at_a_time = asyncio.Lock() if setup.deterministic else nullcontext()

    @property
    def idle_seconds(self) -> float:
        """How long the agent has gone without the model. A refused request is no sign of life."""
        return 0.0 if self._lanes else time.monotonic() - self._idle_since

    def note_refusal(self, error: ApiError) -> None:
        self.refusal = str(error)
        self._refused += 1  # This is the server's thread, which must leave `counts` alone.

    async def close(self) -> None:
        """Cancel the requests that the agent left behind."""
        self._over = True
        self.counts["requests_refused"] = self._refused
        if tasks := [task for task in self._requests if task and task.cancel()]:
            await asyncio.wait(tasks)
        # A coding agent that was started without tools makes only requests that look like these.
        for turn in () if self._refused else self._side_turns or ():
            self._record(*turn, first=True)
            self.counts.update(turns=1, side_requests=-1)

    async def respond(self, query: Query, listener: Listener | None) -> ApiReply:
        if self._over:
            raise ApiError("The episode is over.", status=401)
        self._requests.add(task := asyncio.current_task())
        is_aside = query.is_side_request or not query.n
        try:
            await load_images(self._setup.chat, query, self._setup.max_tokens)
            return await (self._respond_aside if is_aside else self._respond)(query, listener)
        except ApiError as error:
            if error.code == CONTEXT_TOO_LONG and not is_aside:
                self.limit = FinishReason.CONTEXT_FULL
            raise
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            raise ApiError("The episode is over.", status=401) from error
        finally:
            self._requests.discard(task)

    async def _respond(self, query: Query, listener: Listener | None) -> ApiReply:
        self._side_turns = None
        if not self._turns_left:
            # The turns under way end first, as they would if the requests had come one by one.
            await self._idle.wait()
            self.limit = FinishReason.MAX_TURNS
            raise ApiError(f"The episode has had its {self._max_turns} turns (rollout.max_turns).")
        prompt, allowed = self._prompt(query)
        most = min(allowed, query.max_tokens or allowed)
        self._setup.watch(Observation(query.messages[-1]["content"]))
        with self._turn():
            sampled = await self._sample_all(prompt.context, query, most, "turn", listener)
        choices = [self._record(prompt, query, s, first=not i) for i, s in enumerate(sampled)]
        self.counts.update(f"overridden_{name}" for name in self._overridden(query))
        self.counts.update(turns=1, extra_choices=query.n - 1)
        cut = most == allowed and sum(choice.finish == "length" for choice in choices)
        self.counts["turns_cut"] += cut
        self.limit, self.refusal = FinishReason.MAX_NEW_TOKENS if cut else None, None
        return ApiReply(len(prompt.context), tuple(choices))

    async def _respond_aside(self, query: Query, listener: Listener | None) -> ApiReply:
        """A title, or a count of tokens: it uses no turn, and is not recorded."""
        if query.n and not self._side_requests_left:
            raise ApiError("The episode has had all its side requests.")
        prompt, allowed = self._prompt(query)
        self._side_requests_left -= bool(query.n)
        most = min(allowed, query.max_tokens or allowed)
        sampled = await self._sample_all(prompt.context, query, most, "side", listener)
        self.counts["side_requests"] += len(sampled)
        if self._side_turns is not None:
            self._side_turns += [(prompt, query, spans) for spans in sampled]
        choices = (read_turn(prompt.context, query, spans, 0).choice for spans in sampled)
        return ApiReply(len(prompt.context), tuple(choices))

    def _prompt(self, query: Query) -> tuple[Prompt, int]:
        """With the most tokens that the run allows the turn."""
        setup, prompts = self._setup, list[Prompt]()

        def build() -> Transcript:
            prompts.append(self._index.prompt(query))
            return prompts[0].context

        context = checked_context(setup.chat, query, setup.max_tokens, build)
        return prompts[0], min(setup.rollout.reply_limit(), setup.max_tokens - len(context))

    async def _sample_all(
        self, context: Transcript, query: Query, most: int, purpose: str, listener: Listener | None
    ) -> list[tuple[Span, ...]]:
        if listener:
            listener(Started(len(context)))
        numbers = islice(self._seeds[purpose], query.n)
        seeds = [derive_seed(self._seed, self._id, purpose, number) for number in numbers]
        return await asyncio.gather(*(self._sample(context, query, seed, most) for seed in seeds))

    async def _sample(
        self, context: Transcript, query: Query, seed: int, most: int
    ) -> tuple[Span, ...]:
        sampler = self._sampler
        async with self._one_at_a_time:
            with self._lane() as lane:
                if not isinstance(sampler, ModelSampler):
                    turn_input = TurnInput(
                        episode_id=lane,
                        transcript=context,
                        seed=seed,
                        max_new_tokens=most,
                        expert=lambda: self._expert(query),
                        free_tokens=self._setup.max_tokens - len(context),
                    )
                    return await sampler.act(turn_input)
                is_free = not (query.must_call or query.may_call) and query.answer_schema is None
                request = Request(
                    episode_id=lane,
                    context=context.session.spans,
                    seed=seed,
                    temperature=sampler.temperature,
                    max_new_tokens=most,
                    min_new_tokens=min(sampler.min_new_tokens, most),
                    top_k=sampler.top_k,
                    top_p=sampler.top_p,
                    reply_format=sampler.reply_format if is_free else None,
                )
                return await sample_turn(sampler.engine, request, context, query, None)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A request that the client gives up on uses a turn too, or its retries would never end."""
        self._turns_left -= 1
        self._under_way += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._idle.set()

    @contextmanager
    def _lane(self) -> Iterator[str]:
        """An engine caches one context for each id, so turns that overlap need ids of their own."""
        number = next(n for n in count() if n not in self._lanes)
        lane = f"{self._id}.{number}" if number else self._id
        self._lanes.add(number)
        try:
            with self._sampler.keep_cache(lane) if number else nullcontext():
                yield lane
        finally:
            self._lanes.discard(number)
            self._idle_since = time.monotonic()

    def _record(
        self, prompt: Prompt, query: Query, spans: tuple[Span, ...], *, first: bool
    ) -> ApiChoice:
        turn = read_turn(prompt.context, query, spans, self.counts["tool_calls"])
        goes_on = self._index.record(prompt, spans, turn.choice, query.model)
        if not goes_on and first and self.counts["turns"]:
            self.counts["rewrites" if prompt.rewritten else "history_breaks"] += 1
        self.counts.update(
            tool_calls=len(turn.reply.calls),
            invalid_calls=_invalid_calls(turn, query),
            calls_dropped=turn.calls_dropped,
        )
        return turn.choice

    def _overridden(self, query: Query) -> list[str]:
        ours = {name: getattr(self._sampler, name, None) for name in query.sampling}
        return [*query.hints, *(name for name in ours if ours[name] != query.sampling[name])]


def _invalid_calls(turn: SampledTurn, query: Query) -> int:
    if turn.reply.problem:
        return 1
    names = {tool["function"]["name"] for tool in query.tools}
    return sum(call.name not in names for call in turn.reply.calls)
