"""One forward pass for the turns under way: on a shared cache, or as a padded batch."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count

import numpy as np
from torch import Tensor

from rolltree.engines.cache import KVCache, Node, PrefixIndex, SlotTable, StateCache
from rolltree.engines.turn import Generation
from rolltree.errors import RunError
from rolltree.models.kernels import KEYS_STEP
from rolltree.models.packed import fast_layers
from rolltree.models.padded import PaddedBatch
from rolltree.models.policy import Policy
from rolltree.models.segments import ROOT, Segments
from rolltree.models.tree import Branch, Ints, Row

_MOST_CPU_COPIES = 2.5
_DEFAULT_CACHE_MB = 2048
# From about this many tokens on, attention is most of a token's cost, so a pass takes fewer.
_DEEP = 4096
_LONG_PROMPT_SHARE = 1 / 16
# In units of the policy's `batch_tokens`: what a padded batch reads at once, and comes to hold.
_PADDED_PREFILL, _PADDED_CACHE = 8, 32


@dataclass
class _Sequence:
    node: Node
    path: Ints
    table_row: int
    anchors: tuple[int, ...]
    """The lengths at which later turns are likely to want recurrent states."""
    in_table: int = 0
    """How much of the path the slot table has."""


class _ForwardBatch:
    def __init__(self) -> None:
        self.pieces: list[Row] = []
        self.branches: list[Branch] = []
        self.table_rows: list[int] = []
        self.index_of: dict[int, int] = {}  # by slot
        self.ready: list[Generation] = []
        self.wanted: list[int] = []
        """The indices of the tokens whose states the ready turns sample from."""

    def add(self, row: Row, path: Ints, new: int, table_row: int) -> None:
        self.table_rows.append(table_row)
        start = len(self.index_of)
        self.index_of |= {slot: start + i for i, slot in enumerate(path[-new:].tolist())}
        self.pieces.append(row[len(path) - new : len(path)])
        self.branches.append(Branch(path, new))


class TreeRunner:
    def __init__(self, policy: Policy, cache_mb: float | None) -> None:
        self._policy, self._cache_mb = policy, cache_mb
        self.share = 1.0
        """Of the usual sizes of the cache and of a pass. It falls when memory runs out."""
        self.computed_tokens = 0
        self.for_update = False
        """Keep the products' outputs, and each episode's prompt after its end."""
        self._running: dict[Generation, _Sequence] = {}
        self.clear()

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """The bytes of a token's keys and values, and of a recurrent state."""
        policy, kv_cache, states = self._policy, KVCache(), StateCache(self._policy.device)
        store = partial(kv_cache.write, policy.tensor([0]), 1)
        branches = [Branch(np.arange(1), 1)]
        states.prepare([ROOT], [0], [0])
        plan = policy.attention(branches, store, segments=Segments(branches, [0]), states=states)
        policy.hidden(Row.of_text([0], 0, policy.axes), plan)
        return max(kv_cache.nbytes, 1), states.nbytes

    def step(self, turns: Sequence[Generation]) -> tuple[list[Generation], Tensor, Ints]:
        """Chunked prefill and decode in one pass. Returns the turns ready to sample, the hidden
        states, and the rows of those that they sample from.
        """
        batch, admitting = _ForwardBatch(), True
        most = int(self._policy.batch_tokens * self.share)
        long: list[tuple[Generation, int]] = []
        self._running = {turn: self._running[turn] for turn in turns if turn in self._running}
        if self._policy.device.type != "cpu":
            # A group's turns go side by side, so that attention reads their prompt's keys once.
            running = sorted(self._running, key=lambda turn: turn.request.episode_id)
            turns = [*running, *(turn for turn in turns if turn not in self._running)]
        for turn in turns:
            budget = most - len(batch.index_of)
            if turn not in self._running:
                # Turns start in order, so that a long one does not starve.
                admitting = admitting and budget > 0 and self._admit(turn, batch)
                if not admitting:
                    continue
            done = len(self._running[turn].path)
            if len(turn.row) - done > (chunk := most * _DEEP // max(done, _DEEP)):
                long.append((turn, chunk))
            else:
                self._read(turn, budget, batch)
        # Long prompts come last, and get little of a pass that others are waiting for.
        before, share = len(batch.index_of), _LONG_PROMPT_SHARE if batch.ready else 1
        for turn, chunk in long:
            self._read(turn, min(most, before + int(chunk * share)) - len(batch.index_of), batch)
        self.computed_tokens += len(batch.index_of)
        return batch.ready, self._forward(batch), np.array(batch.wanted, dtype=np.int64)

    def release(self, episode_id: str) -> None:
        self._prompted.discard(episode_id)
        self.index.release(episode_id)
        self.states.release(episode_id)

    def clear(self) -> None:
        self.kv_cache, self.states = KVCache(), StateCache(self._policy.device)
        self.index = PrefixIndex(0, self.states.drop if self._policy.recurrent_layers else None)
        self._table = SlotTable(self._policy.device)
        self._running = {}
        self._prompted: set[str] = set()

    def _read(self, turn: Generation, budget: int, batch: _ForwardBatch) -> None:
        """Add at least one of the turn's next tokens to the batch, and after the last its draft."""
        state, row = self._running[turn], turn.row
        state.node, state.path = self._schedule(turn, row, max(budget, 1), batch)
        if len(path := state.path) == len(row):
            if self.for_update and turn.request.episode_id not in self._prompted:
                self._keep_prompt(turn.request.episode_id, state.node)
            if turn.draft:
                row = row.followed_by(turn.draft)
                _, path = self._schedule(turn, row, len(turn.draft), batch)
            for end in range(len(turn.row), len(row) + 1):
                # The cache has keys and values, but no hidden states: compute this one again.
                if path[end - 1] not in batch.index_of:
                    batch.add(row, path[:end], 1, state.table_row)
                batch.wanted.append(batch.index_of[path[end - 1]])
            batch.ready.append(turn)
        self._table.write(state.table_row, path, state.in_table)
        state.in_table = len(state.path)

    def _keep_prompt(self, episode_id: str, end: Node) -> None:
        """Under an id of its own, until its room is needed. Recurrent layers would need states."""
        self._prompted.add(episode_id)
        if not self._policy.recurrent_layers:
            self.index.pin(f"\0prompt {end.slot}", end)

    def _admit(self, turn: Generation, batch: _ForwardBatch) -> bool:
        """Start a turn only if all the turns under way can then finish within the memory limit."""
        if not self.index.capacity:
            spare = self._policy.spare_bytes()
            default = _DEFAULT_CACHE_MB << 20 if spare is None else spare // 2
            size = int(self.share * (self._cache_mb * 2**20 if self._cache_mb else default))
            token_bytes, state_bytes = self._sizes
            self.states.capacity = max(1, size // 2 // state_bytes) if state_bytes else sys.maxsize
            self.index.capacity = (size // 2 if state_bytes else size) // token_bytes
        if self._cache_mb is None or self.share < 1:
            self.index.capacity = max(self.index.capacity, turn.max_length)
        if turn.max_length > self.index.capacity:
            raise RunError(
                f"a turn of up to {turn.max_length} tokens does not fit the cache of "
                f"{self.index.capacity}. Raise rollout.cache_mb."
            )
        if len(self._running) >= self.states.capacity:
            return False
        node, slots, matched = self._match(self.index.root, turn.row.keys.tolist(), batch)
        self.index.pin(turn.request.episode_id, node)
        taken = {state.table_row for state in self._running.values()}
        table_row = next(row for row in count() if row not in taken)
        # Another sample of this prompt computes its last token again, for the hidden state.
        anchors = min(matched, len(turn.row) - 1), len(turn.row) - 1
        cached = _Sequence(node, np.array(slots, dtype=np.int64), table_row, anchors)
        running = self._running | {turn: cached}
        needed = sum(other.max_length - len(state.path) for other, state in running.items())
        if self.index.evict(needed, keep={other.request.episode_id for other in running}):
            self._running = running
        return turn in self._running

    def _match(
        self, start: Node, keys: list[int], batch: _ForwardBatch
    ) -> tuple[Node, list[int], int]:
        """The last node and the slots of the tokens that need not be computed, and how many tokens
        are in the cache. Recurrent layers can only go on from a state.
        """
        node, slots = self.index.match(start, keys)
        matched = len(slots)
        while self._policy.recurrent_layers and slots and slots[-1] not in batch.index_of:
            if len(slots) < len(keys) and slots[-1] in self.states:
                break
            node = node.parent or start
            slots.pop()
        return node, slots, matched

    def _schedule(
        self, turn: Generation, row: Row, most: int, batch: _ForwardBatch
    ) -> tuple[Node, Ints]:
        """Match the row against the cache, and add up to `most` uncached tokens to the batch."""
        state, episode_id = self._running[turn], turn.request.episode_id
        keys = row.keys[len(state.path) :].tolist()
        node, cached, _ = self._match(state.node, keys, batch)
        # This frees the rejected tokens of the last draft.
        self.index.pin(episode_id, node)
        stop = len(cached) + most
        if (vision := self._policy.vision) and vision.two_way:
            # An image's tokens see each other, so they go through the model together.
            while stop < len(keys) and row.features[len(state.path) + stop - 1] >= 0:
                stop += 1
        node, new = self.index.insert(node, keys[len(cached) : stop])
        self.index.pin(episode_id, node)
        path = np.concatenate([state.path, np.array(cached + new, dtype=np.int64)])
        if new:
            batch.add(row, path, len(new), state.table_row)
        return node, path

    def _forward(self, batch: _ForwardBatch) -> Tensor:
        policy = self._policy
        size = min(1 << self.index.allocated.bit_length(), self.index.capacity)
        store = partial(self.kv_cache.write, policy.tensor(list(batch.index_of)), size)
        self._table.flush()
        longest = max(len(branch.path) for branch in batch.branches)
        padding = -longest % KEYS_STEP.get(policy.device.type, 1)
        paths = partial(self._table.read, batch.table_rows, longest + padding)
        # On a CPU, gathering each path pays only where the paths have little in common.
        copies = longest * len(batch.branches) / (self.index.capacity - self.index.room)
        gathers = policy.device.type != "cpu" or (
            len(batch.branches) > 2 and copies < _MOST_CPU_COPIES
        )
        segments = self._segments(batch) if policy.recurrent_layers else None
        attention = policy.attention(
            batch.branches, store, paths if gathers else None, segments=segments, states=self.states
        )
        names = [self.index.hashes[slot] for slot in batch.index_of] if self.for_update else []
        with fast_layers(policy).tokens(names, read=False, write=True):
            return policy.hidden(Row.join(batch.pieces), attention)

    def _segments(self, batch: _ForwardBatch) -> Segments:
        """Chooses the recurrent states to keep, and cuts the batch's branches there."""
        for turn, state in self._running.items():
            lengths = [n for n in (len(state.path), *state.anchors) if 0 < n <= len(state.path)]
            self.states.hold(turn.request.episode_id, [int(state.path[n - 1]) for n in lengths])
        needed = [int(state.path[-1]) for state in self._running.values()]
        chosen = self.states.choose(needed, batch.index_of)
        written = [slot for slot in chosen if slot in batch.index_of]
        segments = Segments(batch.branches, written)
        self.states.prepare(segments.sources, chosen, written)
        return segments


class PaddedRunner:
    """For a model that cannot take a tree. It finishes one batch of turns, and then the next."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self.share = policy, 1.0
        self.computed_tokens = 0
        self.for_update = False
        self._batch: PaddedBatch | None = None
        self._lengths: dict[Generation, int] = {}
        """How many of each turn's tokens the batch has read."""

    def step(self, turns: Sequence[Generation]) -> tuple[list[Generation], Tensor, Ints]:
        alive = set(turns)
        kept = [n for n, turn in enumerate(self._lengths) if turn in alive]
        lengths = {turn: known for turn, known in self._lengths.items() if turn in alive}
        if self._batch and self._batch.cached and kept:
            # Forced tokens go in one a step too: some recurrent caches take no more than that.
            self._batch.advance(kept, [turn.row[n : n + 1] for turn, n in lengths.items()])
            self._lengths = {turn: known + 1 for turn, known in lengths.items()}
        else:
            self._lengths = {turn: len(turn.row) for turn in self._choose(turns)}
            self._batch = PaddedBatch(self._policy, [turn.row for turn in self._lengths])
        self.computed_tokens += self._batch.computed_tokens
        ready = {n: t for n, (t, known) in enumerate(self._lengths.items()) if known == len(t.row)}
        return list(ready.values()), self._batch.logits, np.array(list(ready), dtype=np.int64)

    def release(self, episode_id: str) -> None:
        """Nothing outlives a turn here."""

    def clear(self) -> None:
        self._batch, self._lengths = None, {}

    def _choose(self, turns: Sequence[Generation]) -> list[Generation]:
        policy, chosen = self._policy, list[Generation]()
        prompts: set[bytes] = set()
        for turn in turns:
            if not policy.supports_left_padding and len(turn.row) != len(turns[0].row):
                continue
            prompts.add(turn.row.keys.tobytes())
            more = [*chosen, turn]
            read = len(prompts) * max(len(other.row) for other in more) / _PADDED_PREFILL
            held = len(more) * max(other.max_length for other in more) / _PADDED_CACHE
            if chosen and max(read, held) > policy.batch_tokens * self.share:
                break
            chosen = more
        return chosen
