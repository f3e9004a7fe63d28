"""Continuous batching on the model that is being trained."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from rolltree.engines.drafts import NgramDrafter
from rolltree.engines.protocol import Request
from rolltree.engines.runners import PaddedRunner, TreeRunner
from rolltree.engines.turn import Generation, sample
from rolltree.episodes.record import Span
from rolltree.models.hardware import OutOfMemory, within_memory
from rolltree.models.layers import Forwards, overriding
from rolltree.models.packed import fast_layers
from rolltree.models.policy import Policy

log = logging.getLogger(__name__)

# A forward pass costs much the same for any batch size, so wait briefly for quick tools.
_BATCH_WAIT_SECONDS = 0.03
# A request takes several rounds of the event loop to get here, and its reply to get out. With one
# round between two forward passes, each of them would wait for a whole pass.
_LOOP_ROUNDS = 8
# Draft tokens for one turn and for a batch. Each needs logits, so large batches draft less.
_DRAFT_TOKENS, _BATCH_DRAFT_TOKENS = 24, 192
_MEMORY_ADVICE = "Set a lower rollout.cache_mb or context.max_tokens"
_SMALLEST_SHARE = 1 / 64


class LocalEngine:
    """Runs the model in the event loop's own thread: a second thread would start a second team
    of OpenMP workers, which slows both. Environments run elsewhere, and go on meanwhile.

    With `lockstep`, each forward pass waits for every episode, so timing cannot change a batch.
    """

    def __init__(
        self, policy: Policy, *, cache_mb: float | None = None, lockstep: bool = False
    ) -> None:
        self._policy, self._lockstep = policy, lockstep
        self.runner = TreeRunner(policy, cache_mb) if policy.on_tree else PaddedRunner(policy)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.passes: Counter[str] = Counter()
        # A recurrent state cannot be taken back to where a draft went wrong. On MPS each length
        # of draft would be a new shape, which takes memory for good.
        self._may_draft = not policy.recurrent_layers and policy.device.type != "mps"
        self._packed: Forwards | None = None
        self._drafts = NgramDrafter()
        self._episodes: set[str] = set()
        self._turns: dict[Generation, asyncio.Future[None]] = {}
        self._arrived: dict[Generation, asyncio.Future[None]] = {}
        self._scheduler: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._wait_until = 0.0

    @contextmanager
    def keep_cache(self, episode_id: str) -> Iterator[None]:
        self._episodes.add(episode_id)
        self._wait_until = time.monotonic() + _BATCH_WAIT_SECONDS
        try:
            yield
        finally:
            self._episodes.discard(episode_id)
            self.runner.release(episode_id)
            self._changed.set()

    async def generate(self, request: Request) -> tuple[Span, ...]:
        turn = Generation(request, self._policy, self._policy.version)
        if turn.choice:
            self._arrived[turn] = done = asyncio.get_running_loop().create_future()
            if self._scheduler is None or self._scheduler.done():
                self._changed = asyncio.Event()
                self._scheduler = asyncio.create_task(self._run())
            self._changed.set()
            await done
        return turn.spans()

    def generate_now(self, request: Request) -> tuple[Span, ...]:
        """One turn on its own, without an event loop. Its context stays cached for the next."""
        turn = Generation(request, self._policy, self._policy.version)
        try:
            while turn.choice:
                self._forward([turn])
        except BaseException:
            self.runner.clear()
            raise
        return turn.spans()

    @property
    def optimizations(self) -> list[str]:
        """The quick forms of the layers that sampling uses, in words."""
        return fast_layers(self._policy).for_sampling()[1]

    def free_cache(self) -> None:
        """Give back the memory that sampling holds. Call it before the weights change."""
        self._packed, self._drafts, self._policy.free_sampler = None, NgramDrafter(), None
        self.runner.clear()

    async def _run(self) -> None:
        while self._turns or self._arrived:
            await self._wait_for_turns()
            arrived = sorted(self._arrived.items(), key=lambda item: item[0].request.episode_id)
            self._arrived = {}
            self._turns = {t: f for t, f in [*self._turns.items(), *arrived] if not f.done()}
            try:
                if self._turns:
                    self._step()
            except Exception as error:
                # The cache may now list tokens that were never computed.
                self.runner.clear()
                for done in self._turns.values():
                    done.set_exception(error)
                self._turns = {}

    async def _wait_for_turns(self) -> None:
        for _ in range(_LOOP_ROUNDS):
            await asyncio.sleep(0)
        while len(self._turns) + len(self._arrived) < len(self._episodes):
            timeout = None if self._lockstep else self._wait_until - time.monotonic()
            if timeout is not None and timeout <= 0:
                return
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout)

    def _step(self) -> None:
        for turn in self._forward(list(self._turns)):
            if turn.choice is None:
                self._turns.pop(turn).set_result(None)
                self._wait_until = time.monotonic() + _BATCH_WAIT_SECONDS

    def _forward(self, turns: list[Generation]) -> list[Generation]:
        """If memory runs out, the turns go on from their tokens, with half the cache and pass."""
        runner, share = self.runner, self.runner.share
        while True:
            try:
                ready = self._pass(turns)
                break
            except OutOfMemory:
                runner.clear()
                if self._policy.deterministic or runner.share <= _SMALLEST_SHARE:
                    runner.share = share
                    raise
            runner.share /= 2
        if runner.share < share:
            log.warning(f"The device ran out of memory, so sampling now takes {runner.share:.0%}.")
        return ready

    @torch.inference_mode()
    def _pass(self, turns: list[Generation]) -> list[Generation]:
        started, before = time.perf_counter(), self.runner.computed_tokens
        for turn in turns if self._policy.on_tree and self._may_draft else ():
            turn.propose(self._drafts, min(_DRAFT_TOKENS, _BATCH_DRAFT_TOKENS // len(turns)))
        decoded = sum(1 + len(turn.draft) for turn in turns)
        with within_memory(_MEMORY_ADVICE), overriding(self._forwards()):
            ready, states, index = self.runner.step(turns)
            with fast_layers(self._policy).logits(read=False, write=self.runner.for_update):
                sample(self._policy, ready, states, index, self._drafts)
        kind = "prefill" if self.runner.computed_tokens - before > decoded else "decode"
        self.seconds[kind] += time.perf_counter() - started
        self.passes[kind] += 1
        return ready

    def _forwards(self) -> Forwards:
        """The quick forms of the layers, for the weights as they are now."""
        if self._packed is None:
            self._packed = fast_layers(self._policy).for_sampling()[0]
        return self._packed
