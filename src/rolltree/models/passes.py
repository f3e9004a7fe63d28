"""A tree that is larger than the budget, as several forward passes.

A trunk is a prefix that several passes share. It is computed once, before them. They attend to its
keys and values, and sum their gradients there, and its own backward pass comes last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from rolltree.models.tree import Row, depth_first

# Any pass reads all the weights, which costs as much as computing this many tokens again.
_SHORTEST_TRUNK = 48
_MOST_LEVELS = 64

_Sorted = list[tuple[int, int]]
"""Indices of rows in depth-first order, each with the length that it shares with the one before."""


@dataclass(frozen=True)
class Pass:
    """Some rows' tokens from `start` up to `stop`. Those before `start` are in trunks."""

    rows: list[int]
    start: int
    stop: int
    tokens: int
    checkpointed: bool
    above: tuple["Pass", ...] = ()
    """The passes that go on from this one, if it is a trunk."""

    @property
    def all_tokens(self) -> int:
        return self.tokens + sum(other.all_tokens for other in self.above)


def plan(rows: Sequence[Row], budget: int, *, trunks: bool = True) -> list[Pass]:
    """Passes that keep the activations of at most `budget` tokens at a time.

    A row that is longer than that has checkpointed passes.
    """
    lengths = [len(row) for row in rows]

    def size(part: _Sorted, start: int) -> int:
        return lengths[part[0][0]] - start + sum(lengths[i] - shared for i, shared in part[1:])

    def whole(part: _Sorted, start: int, room: int) -> Pass:
        members, tokens = [i for i, _ in part], size(part, start)
        return Pass(members, start, max(lengths[i] for i in members), tokens, tokens > room)

    def split(part: _Sorted, start: int, room: int, level: int) -> list[Pass]:
        if len(part) == 1 or size(part, start) <= room:
            return [whole(part, start, room)]
        common = min(shared for _, shared in part[1:])
        deeper = trunks and level < _MOST_LEVELS
        if deeper and (tokens := common - start) >= min(_SHORTEST_TRUNK, room // 4 + 1):
            checkpointed = max(lengths[i] for i, _ in part) - start > room
            left = room if checkpointed else room - tokens
            longer = [(i, shared) for i, shared in part if lengths[i] > common]
            above = tuple(split(longer, common, left, level + 1)) if longer else ()
            return [Pass([i for i, _ in part], start, common, tokens, checkpointed, above)]
        cuts = [n for n, (_, shared) in enumerate(part) if not n or shared == common or not deeper]
        bundles: list[_Sorted] = []
        used = 0
        for child in (part[a:b] for a, b in pairwise([*cuts, len(part)])):
            used += size(child, child[0][1])
            if not bundles or used > room:
                bundles.append([])
                used = size(child, start)
            bundles[-1] += child
        return [found for bundle in bundles for found in split(bundle, start, room, level + 1)]

    return split(depth_first(rows), 0, budget, 0)


class Trunks:
    """The keys and values of a pass: those of the trunks below it, and then its own."""

    def __init__(self, below: "Trunks | None", *, keep: bool) -> None:
        self._below, self._keep = below, keep
        self._computed: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}
        self._leaves: dict[torch.nn.Module, list[Tensor]] = {}

    def __call__(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self._below:
            earlier = self._below._leaves[layer]
            key, value = torch.cat([earlier[0], key]), torch.cat([earlier[1], value])
        # A checkpointed layer comes here a second time.
        if self._keep and layer not in self._computed:
            self._computed[layer] = key, value
            self._leaves[layer] = [x.detach().requires_grad_(x.requires_grad) for x in (key, value)]
        return key, value

    def gradients(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each of the pass's tensors, with what the passes above have summed for it."""
        return [
            (tensor, leaf.grad)
            for layer, pair in self._computed.items()
            for tensor, leaf in zip(pair, self._leaves[layer], strict=True)
        ]

    def release(self) -> None:
        """A checkpoint's graph refers to this object, which would keep both alive."""
        self._computed.clear()
        self._leaves.clear()
