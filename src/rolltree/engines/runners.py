"""One forward pass for the turns under way: on a shared cache, or row by row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rolltree.engines.cache import KeyValuePool, Node, PrefixIndex
from rolltree.engines.turn import Turn
from rolltree.errors import RunError
from rolltree.models.attention import TreeAttention
from rolltree.models.policy import Policy
from rolltree.models.tree import Branch, Ints, Row

_PASS_TOKENS = 1024
_DEFAULT_CACHE_MB = 2048


@dataclass
class _Progress:
    node: Node
    path: Ints


class TreeRunner:
    def __init__(self, policy: Policy, cache_mb: float | None) -> None:
        self._policy, self._limited = policy, cache_mb is not None
        self.pool = KeyValuePool()
        self.index = PrefixIndex(
            int((cache_mb or _DEFAULT_CACHE_MB) * 2**20) // self._bytes_a_token()
        )
        self.computed_tokens = 0
        self._running: dict[Turn, _Progress] = {}

    def step(self, turns: Sequence[Turn]) -> tuple[list[Turn], Tensor]:
        """Read on in as many turns as fit. Returns those read to their end, with their states."""
        pieces: list[Row] = []
        branches: list[Branch] = []
        computed: dict[int, int] = {}  # from a slot to its place in this pass
        ready = []
        self._running = {turn: self._running[turn] for turn in turns if turn in self._running}
        budget, admitting = _PASS_TOKENS, True
        for turn in turns:
            if turn not in self._running:
                # Turns start in order, so that a long one is not passed over for ever.
                admitting = admitting and budget > 0 and self._admit(turn)
                if not admitting:
                    continue
            new = self._extend(turn, max(budget, 1))
            path = self._running[turn].path
            if len(path) == len(turn.row):
                ready.append(turn)
                # A cached token has its keys and values, but its state has to be computed again.
                new = new or int(path[-1] not in computed)
            if new:
                start = len(computed)
                computed |= {slot: start + i for i, slot in enumerate(path[-new:].tolist())}
                pieces.append(turn.row[len(path) - new : len(path)])
                branches.append(Branch(path, new))
                budget -= new
        hidden = self._forward(Row.join(pieces), branches, list(computed))
        self.computed_tokens += len(computed)
        return ready, hidden[[computed[self._running[turn].path[-1]] for turn in ready]]

    def release(self, episode_id: str) -> None:
        self.index.release(episode_id)

    def clear(self) -> None:
        self.pool, self.index = KeyValuePool(), PrefixIndex(self.index.capacity)
        self._running = {}

    def _admit(self, turn: Turn) -> bool:
        """Start a turn only if all the turns under way can then finish within the memory limit."""
        if not self._limited:
            self.index.capacity = max(self.index.capacity, turn.limit)
        if turn.limit > self.index.capacity:
            raise RunError(
                f"a turn of up to {turn.limit} tokens does not fit the cache of "
                f"{self.index.capacity}. Raise rollout.cache_mb."
            )
        node, slots = self.index.follow(self.index.root, turn.row.keys.tolist())
        self.index.hold(turn.request.episode_id, node)
        running = self._running | {turn: _Progress(node, np.array(slots, dtype=np.int64))}
        needed = sum(other.limit - len(progress.path) for other, progress in running.items())
        if self.index.make_room(needed, keep={other.request.episode_id for other in running}):
            self._running = running
        return turn in self._running

    def _extend(self, turn: Turn, most: int) -> int:
        progress = self._running[turn]
        keys = turn.row.keys[len(progress.path) :].tolist()
        node, cached = self.index.follow(progress.node, keys)
        progress.node, new = self.index.grow(node, keys[len(cached) : len(cached) + most])
        progress.path = np.concatenate([progress.path, np.array(cached + new, dtype=np.int64)])
        self.index.hold(turn.request.episode_id, progress.node)
        return len(new)

    def _forward(self, packed: Row, branches: list[Branch], slots: list[int]) -> Tensor:
        size = min(1 << self.index.slots_made.bit_length(), self.index.capacity)
        store = partial(self.pool.write, self._policy.tensor(slots), size)
        return self._policy.hidden(packed, TreeAttention(branches, self._policy.device, store))

    @torch.inference_mode()
    def _bytes_a_token(self) -> int:
        policy, pool = self._policy, KeyValuePool()
        store = partial(pool.write, policy.tensor([0]), 1)
        token = Row.of_text([0], 0, policy.vision.axes if policy.vision else 1)
        policy.hidden(token, TreeAttention([Branch(np.arange(1), 1)], policy.device, store))
        return pool.nbytes


class RowRunner:
    """Finishes one turn at a time, with the model's own cache."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.computed_tokens = 0
        self._last: tuple[Turn | None, int, dict[str, Any]] = (None, 0, {})

    def step(self, turns: Sequence[Turn]) -> tuple[list[Turn], Tensor]:
        turn = turns[0]
        last, known, cache = self._last
        # Recurrent caches go on by one token at a time, and not all of them by more.
        if last is not turn or not cache or len(turn.row) != known + 1:
            known, cache = 0, {}
        row = turn.row[known:]
        states, cache = self._policy.plain(row, np.array([len(row) - 1]), cache)
        self._last = (turn, len(turn.row), cache)
        self.computed_tokens += len(row)
        return [turn], states

    def release(self, episode_id: str) -> None:
        """Nothing outlives a turn here."""

    def clear(self) -> None:
        self._last = (None, 0, {})
