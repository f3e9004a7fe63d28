"""A tree that is larger than the token budget, as several micro-batches.

A prefix that several of them share is a micro-batch of its own, computed once before its children.
They read its keys, values and states and sum their gradients there. Its backward pass comes last.
A long row is cut along its length in the same way: each piece is the prefix of the next.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rolltree.models.hardware import to_host
from rolltree.models.tree import Row, depth_first

# A shorter prefix is cheaper to recompute than to give a forward pass of its own.
_SHORTEST_PREFIX = 48
_MAX_DEPTH = 64

_Sorted = list[tuple[int, int]]
"""Indices of rows in depth-first order, each with the length that it shares with the one before."""


@dataclass(frozen=True)
class MicroBatch:
    """Some rows' tokens from `start` up to `stop`. Those before are its parents'."""

    rows: list[int]
    start: int
    stop: int
    tokens: int
    checkpointed: bool
    children: tuple["MicroBatch", ...] = ()
    """Those that go on from this one, if it is a shared prefix."""

    @property
    def all_tokens(self) -> int:
        return self.tokens + sum(other.all_tokens for other in self.children)


def plan(rows: Sequence[Row], budget: int, *, prefixes: bool = True) -> list[MicroBatch]:
    """Micro-batches that keep the activations of at most `budget` tokens at a time.

    A row that is longer than that gets activation checkpointing.
    """
    lengths = [len(row) for row in rows]

    def size(part: _Sorted, start: int) -> int:
        return lengths[part[0][0]] - start + sum(lengths[i] - shared for i, shared in part[1:])

    def unsplit(part: _Sorted, start: int, budget: int) -> MicroBatch:
        members, tokens = [i for i, _ in part], size(part, start)
        return MicroBatch(members, start, max(lengths[i] for i in members), tokens, tokens > budget)

    def split(part: _Sorted, start: int, budget: int, level: int) -> list[MicroBatch]:
        if len(part) == 1 or size(part, start) <= budget:
            return [unsplit(part, start, budget)]
        common = min(shared for _, shared in part[1:])
        deeper = prefixes and level < _MAX_DEPTH
        if deeper and (tokens := common - start) >= min(_SHORTEST_PREFIX, budget // 4 + 1):
            checkpointed = max(lengths[i] for i, _ in part) - start > budget
            left = budget if checkpointed else budget - tokens
            longer = [(i, shared) for i, shared in part if lengths[i] > common]
            children = tuple(split(longer, common, left, level + 1)) if longer else ()
            return [MicroBatch([i for i, _ in part], start, common, tokens, checkpointed, children)]
        cuts = [n for n, (_, shared) in enumerate(part) if not n or shared == common or not deeper]
        bundles: list[_Sorted] = []
        used = 0
        for child in (part[a:b] for a, b in pairwise([*cuts, len(part)])):
            used += size(child, child[0][1])
            if not bundles or used > budget:
                bundles.append([])
                used = size(child, start)
            bundles[-1] += child
        return [found for bundle in bundles for found in split(bundle, start, budget, level + 1)]

    return split(depth_first(rows), 0, budget, 0)


def plan_long(rows: Sequence[Row], budget: int) -> list[MicroBatch]:
    """Micro-batches of about `budget` tokens at most, all with activation checkpointing."""
    most = max(budget, max(map(len, rows)) // _MAX_DEPTH)

    def cut(work: MicroBatch) -> MicroBatch:
        # Only one row, or a prefix, has more tokens than the budget.
        if (pieces := -(-work.tokens // most)) > 1:
            stop, features = work.start + work.tokens // pieces, rows[work.rows[0]].features
            while stop < work.stop and features[stop - 1] >= 0:  # An image stays whole.
                stop += 1
            if stop < work.stop:
                rest = cut(replace(work, start=stop, tokens=work.stop - stop))
                return MicroBatch(work.rows, work.start, stop, stop - work.start, True, (rest,))
        return replace(work, checkpointed=True, children=tuple(map(cut, work.children)))

    return [cut(work) for work in plan(rows, budget)]


class PrefixKV:
    """The keys and values of a micro-batch, in attention's `dtype`; and its last recurrent states.
    With `offload`, the keys, the values and their gradients wait in the host's memory.
    """

    def __init__(
        self, parent: "PrefixKV | None", dtype: torch.dtype, *, keep: bool, offload: bool = False
    ) -> None:
        self._parent, self._dtype, self.keep, self._offload = parent, dtype, keep, offload
        self._held: dict[Hashable, list[_Held]] = {}
        """For each layer's keys and values: those of its ancestors, and then its own."""
        self._handles: list[tuple[Tensor, _Held]] = []
        self._states: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if not (self._parent or self.keep):
            return key, value
        return self._join((layer, "keys"), key), self._join((layer, "values"), value)

    def read(self, key: Hashable) -> Tensor | None:
        return self._parent._states[key][1] if self._parent else None

    def write(self, key: Hashable, states: Tensor) -> None:
        # Activation checkpointing calls each layer again in the backward pass.
        if self.keep and key not in self._states:
            self._states[key] = states, states.detach().requires_grad_(states.requires_grad)

    def gradients(self) -> list[tuple[Tensor, Tensor | None]]:
        """Tensors and their gradients, which pass on all that its children have summed for it."""
        found = [(x, x.detach()) for x, held in self._handles if held.grad is not None]
        return [*found, *((states, leaf.grad) for states, leaf in self._states.values())]

    def release(self) -> None:
        """A checkpoint's graph refers to this object, which would keep both alive."""
        self._held, self._handles, self._states = {}, [], {}

    def _join(self, name: Hashable, new: Tensor) -> Tensor:
        earlier, own = self._parent._held[name] if self._parent else [], None
        if self.keep and name not in self._held:
            own = _Held(new, self._dtype, offload=self._offload)
            self._held[name] = [*earlier, own]
        # A prefix may need a gradient where its child does not, as with a trained image.
        anchor = new.new_empty(0).requires_grad_(any(held.learns for held in earlier))
        joined, handle = _Join.apply(new, anchor, earlier, own)
        if own:
            self._handles.append((handle, own))
        return joined


class _Held:
    """A prefix's keys or values in one layer, and the gradient that its children have summed."""

    def __init__(self, states: Tensor, dtype: torch.dtype, *, offload: bool) -> None:
        self.learns, self._put = states.requires_grad, to_host if offload else Tensor.contiguous
        self.states = self._put(states.detach().to(dtype))
        self.grad: Tensor | None = None

    def add(self, grad: Tensor) -> None:
        if self.learns:
            total = grad.clone() if self.grad is None else self.grad.to(grad.device).add_(grad)
            self.grad = self._put(total)


class _Join(torch.autograd.Function):
    """New keys or values, after the prefix's. The second output is an empty handle: a backward
    pass from it brings in the children's gradient, and only when it has reached this layer.
    """

    @staticmethod
    def forward(
        ctx: Any, new: Tensor, _anchor: Tensor, earlier: list[_Held], own: _Held | None
    ) -> tuple[Tensor, Tensor]:
        ctx.earlier, ctx.own, ctx.device = earlier, own, new.device
        ctx.set_materialize_grads(False)
        parts = [held.states.to(new.device) for held in earlier]
        return torch.cat([*parts, new]) if parts else new, new.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Any, _handle: Any) -> tuple[Tensor | None, ...]:
        for held in ctx.earlier if grad is not None else ():
            held.add(grad[: len(held.states)])
            grad = grad[len(held.states) :]
        if ctx.own and ctx.own.grad is not None:
            summed = ctx.own.grad.to(ctx.device)
            grad = summed if grad is None else summed.add_(grad)
        return grad, None, None, None
