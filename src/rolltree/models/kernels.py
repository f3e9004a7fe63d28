"""The attention kernels. Each is planned once for a forward pass, and called in every layer.

A branch's new tokens attend causally to its path of KV slots. No kernel has a mask for the whole
tree, so the cost grows with tokens times depth, and the indices with the tokens.
"""

import inspect
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rolltree.models.hardware import to_device
from rolltree.models.tree import Branch, Ints, shared_length

_BLOCK_TOKENS = {"cpu": 128}
_LARGE_BLOCK_TOKENS = 512
_LONG_PATH = 2048
# CUDA's fused attention reads a mask's rows in pieces of this many elements.
_MASK_ALIGNMENT = {"cuda": 8}
# MPS compiles a graph for each shape, and keeps it. So its keys come in multiples of this.
KEYS_STEP = {"mps": 256}
# A sink needs one extra dimension, but fused kernels want a width that is a multiple of eight.
_SINK_WIDTH = 8


class Options(NamedTuple):
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    sink: bool = False
    """The queries have been through `with_sinks`."""


class Kernel(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """query and the result: (tokens, heads, width). key and value: (slots, KV heads, width)."""


class Varlen:
    """One variable-length call of FlashAttention, with each branch's path gathered as a sequence.

    `paths` is the engine's table of each branch's slots, (branches, length), already on the device.
    """

    def __init__(
        self, branches: Sequence[Branch], device: torch.device, paths: Tensor | None = None
    ) -> None:
        new, lengths = [b.new for b in branches], [len(b.path) for b in branches]
        offsets = np.array([[0, *accumulate(new)], [0, *accumulate(lengths)]], dtype=np.int32)
        cu_query, cu_key = to_device(offsets, device)
        self._sequences = cu_query, cu_key, max(new), max(lengths)
        if paths is None:
            self._index = to_device(np.concatenate([branch.path for branch in branches]), device)
        else:
            # With the output's size given, this does not wait for the device.
            rows = torch.repeat_interleave(cu_key.diff(), output_size=sum(lengths))
            self._index = paths[rows, torch.arange(len(rows), device=device) - cu_key[rows]]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if key.requires_grad and len(self._index) > 2 * len(key):
            # Kept for the backward pass, a shared prefix's copies would outweigh all activations.
            return recomputed(self._attend)(query, key, value, options)
        return self._attend(query, key, value, options)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        # Cast after the gather, so that the gradients of a shared key are summed in float32.
        key, value = (x.index_select(0, self._index).to(query.dtype) for x in (key, value))
        window = (options.window - 1 if options.window else -1, 0)
        return varlen_attention(
            query.contiguous(),
            key,
            value,
            *self._sequences,
            scale=options.scale,
            window_size=window,
        )


def recomputed(function: Any) -> Any:
    """With activation checkpointing. Dropout is off, so no random state needs saving."""
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


def with_sinks(query: Tensor, sinks: Tensor, options: Options) -> tuple[Tensor, Options]:
    """A sink is one more key, with a value of zero and a fixed score for each head. The queries
    bring that score in a further dimension, which only that key has, so fused kernels still apply.
    """
    if options.softcap:
        raise NotImplementedError("attention with both sinks and a soft cap")
    scale = options.scale or query.shape[-1] ** -0.5
    scores = pad((sinks / scale).to(query.dtype)[:, None], (_SINK_WIDTH - 1, 0))
    query = torch.cat([query, scores.expand(len(query), -1, -1)], -1)
    return query, options._replace(scale=scale, sink=True)


def both_ways(query: Tensor, key: Tensor, value: Tensor, path: Tensor, options: Options) -> Tensor:
    """The queries are the last tokens of `path`, and see each other too. A window looks back."""
    key, value = _gather(key, path), _gather(value, path)
    places = torch.arange(len(path), device=path.device)
    masked = places[-len(query) :, None] - places >= (options.window or len(path))
    query = query.transpose(0, 1).unflatten(0, (len(key), -1))
    mixed = _sdpa(query, key, value, _additive(masked, query.dtype), options)
    return mixed.flatten(0, 1).transpose(0, 1)


def varlen_attention(*arguments: Any, **options: Any) -> Any:
    """Where a sequence has fewer queries than keys, the queries are its last tokens."""
    from torch.nn.attention.varlen import varlen_attn

    options |= _gqa_option(varlen_attn)
    return varlen_attn(*arguments, **options)


def has_varlen(query: Tensor, value: Tensor, options: Options) -> bool:
    width = query.shape[-1]
    fits = width == value.shape[-1] and width % 8 == 0 and width <= 256
    plain = not (options.softcap or options.sink)
    return query.is_cuda and query.dtype != torch.float32 and fits and plain


@cache
def _gqa_option(function: Any) -> dict[str, Any]:
    """torch 2.11 takes fewer KV heads without being asked."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(function).parameters else {}


class Padded:
    """For decoding: one query for each path, and the paths gathered as a padded batch."""

    def __init__(self, branches: Sequence[Branch], paths: Tensor) -> None:
        lengths = to_device([len(branch.path) for branch in branches], paths.device)
        self._index = paths.flatten()
        self._ages = lengths[:, None] - 1 - torch.arange(paths.shape[1], device=paths.device)
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if (window := options.window) not in self._masks:
            masked = (self._ages < 0) | (self._ages >= window) if window else self._ages < 0
            self._masks[window] = _additive(masked, query.dtype)[:, None, None]
        shape = (*self._ages.shape, key.shape[1], -1)
        key, value = (
            x.index_select(0, self._index).view(shape).transpose(1, 2) for x in (key, value)
        )
        # The heads that share a KV head go in as its queries.
        grouped = query.view(len(query), shape[2], -1, query.shape[2])
        return _sdpa(grouped, key, value, self._masks[window], options).flatten(1, 2)


class Blocks:
    """torch's fused attention on any device: short branches in blocks, and long ones in tiles."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        size = _BLOCK_TOKENS.get(device.type, _LARGE_BLOCK_TOKENS)
        longest = max(len(branch.path) for branch in branches)
        rows = size if longest < _LONG_PATH else _LARGE_BLOCK_TOKENS
        rows = min(rows, max(branch.new for branch in branches))
        tiles = _TileMasks(rows, longest, _MASK_ALIGNMENT.get(device.type, 1))
        self._blocks = [
            _Tiled(group[0], device, tiles) if group[0].new > size else _Block(group, device)
            for group in _neighbours(branches, size)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if len(self._blocks) == 1:
            return self._blocks[0](query, key, value, options)
        parts = zip(self._blocks, query.split([block.size for block in self._blocks]), strict=True)
        return torch.cat([block(part, key, value, options) for block, part in parts])


class _Block:
    """Short branches that lie side by side, under one mask over the slots that any of them sees."""

    def __init__(self, branches: list[Branch], device: torch.device) -> None:
        self._branches, self._device = branches, device
        self.size = sum(branch.new for branch in branches)
        every = np.concatenate([branch.path for branch in branches])
        first, last = int(every.min()), int(every.max())
        seen = np.zeros(last + 1, dtype=bool)
        seen[every] = True
        self._select: slice | Tensor = slice(first, last + 1)
        self._width, step = last + 1 - first, KEYS_STEP.get(device.type, 1)
        # Where the KV slots are nearly contiguous, slice and mask: a gather copies in every layer.
        if last - first < 1.25 * seen.sum() and step == 1:
            seen[first:] = True
        else:
            slots = np.flatnonzero(seen)
            self._width = len(slots) + -len(slots) % step
            self._select = to_device(np.resize(slots, self._width), device)
        self._columns: Ints = seen.cumsum() - 1
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        tokens, heads, width = query.shape
        key, value = _gather(key, self._select), _gather(value, self._select)
        group = heads // (key_heads := key.shape[0])
        # With few queries, the heads that share a KV head go in as further queries of one head.
        stacked = group if tokens <= 32 else 1
        query = query.transpose(0, 1) if tokens > 1 else query
        query = query.reshape(key_heads, group // stacked, stacked * tokens, width)
        if (options.window, stacked) not in self._masks:
            mask = _additive(to_device(self._masked(options.window), self._device), query.dtype)
            self._masks[options.window, stacked] = mask.repeat(stacked, 1)
        mixed = _sdpa(query, key, value, self._masks[options.window, stacked], options)
        if tokens == 1:
            return mixed.reshape(1, heads, -1)
        return mixed.reshape(heads, tokens, -1).transpose(0, 1)

    def _masked(self, window: int | None) -> np.ndarray:
        masked, row = np.ones((self.size, self._width), dtype=bool), 0
        for branch in self._branches:
            columns, end = self._columns[branch.path], len(branch.path)
            rows, row = slice(row, row + branch.new), row + branch.new
            if branch.new == 1:
                masked[rows.start, columns[-(window or end) :]] = False
            else:
                ages = np.arange(end - branch.new, end)[:, None] - np.arange(end)
                masked[rows, columns] = (ages < 0) | (ages >= (window or end))
        return masked


class _TileMasks:
    """Every tile's causal mask is a view of a shared tensor: its last rows and its last columns.

    Where a view must start at an aligned address, there is a tensor for each padding on the right.
    """

    def __init__(self, rows: int, longest: int, alignment: int) -> None:
        self.rows, self._longest, self._alignment = rows, longest, alignment
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def get(self, rows: int, columns: int, window: int | None, like: Tensor) -> Tensor:
        padding = -columns % self._alignment
        if (window, padding) not in self._masks:
            width = max(self.rows, min(self._longest, self.rows + (window or self._longest)))
            width += (columns - width) % self._alignment
            mask = like.new_full((self.rows, width), -torch.inf).triu_(width - self.rows + 1)
            if window:
                mask += like.new_full(mask.shape, -torch.inf).tril_(width - self.rows - window)
            self._masks[window, padding] = pad(mask, (0, padding))[:, :width] if padding else mask
        return self._masks[window, padding][-rows:, -columns:]


class _Tiled:
    """One long branch. Its path is gathered once, and each tile of queries sees a slice of that."""

    def __init__(self, branch: Branch, device: torch.device, masks: _TileMasks) -> None:
        self.size, self._masks, path = branch.new, masks, branch.path
        contiguous, whole = (np.diff(path) == 1).all(), slice(int(path[0]), int(path[-1]) + 1)
        self._select = whole if contiguous else to_device(path, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        key, value = _gather(key, self._select), _gather(value, self._select)
        query = query.transpose(0, 1).unflatten(0, (len(key), -1))
        end, window, tiles = key.shape[2] - self.size, options.window, []
        unfused, attend = options.softcap or query.is_mps, _sdpa
        if not (end or unfused or options.sink) and self.size <= (window or self.size):
            return _sdpa(query, key, value, None, options).flatten(0, 1).transpose(0, 1)
        if unfused and query.requires_grad and not query.is_cpu:
            attend = recomputed(_sdpa)  # Or every tile's scores would wait for the backward pass.
        for tile in query.split(self._masks.rows, 2):
            start, end = max(0, end + 1 - window) if window else 0, end + tile.shape[2]
            mask = self._masks.get(tile.shape[2], end - start, window, query)
            mixed = attend(tile, key[:, :, start:end], value[:, :, start:end], mask, options)
            tiles.append(mixed.flatten(0, 1).transpose(0, 1))
        return torch.cat(tiles)


def _neighbours(branches: Sequence[Branch], size: int) -> Iterator[list[Branch]]:
    group: list[Branch] = []
    tokens = seen = 0
    for branch in branches:
        end = len(branch.path)
        added = end - (shared_length(group[-1].path, branch.path) if group else 0)
        # Every token of a block is scored against all the slots that any of them sees.
        if group and (tokens + branch.new > size or seen + added > 2 * end + 4 * size):
            yield group
            group, tokens, seen, added = [], 0, 0, end
        tokens, seen = tokens + branch.new, seen + added
        group.append(branch)
    yield group


def _gather(states: Tensor, select: slice | Tensor) -> Tensor:
    """(slots, KV heads, width) to (KV heads, 1, chosen slots, width)."""
    if not isinstance(select, slice):
        return states.index_select(0, select).transpose(0, 1).unsqueeze(1)
    if states.requires_grad:
        return states[select].transpose(0, 1).unsqueeze(1)
    # The same view in one call, as decoding a token is mostly the cost of calls.
    (_, heads, width), (slot, head, step) = states.shape, states.stride()
    shape = heads, 1, select.stop - select.start, width
    start = states.storage_offset() + select.start * slot
    return states.as_strided(shape, (head, head, slot, step), start)


def _additive(masked: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, how: Options) -> Tensor:
    """Without a mask, attention is causal."""
    if key.dtype != query.dtype:
        key, value = key.to(query.dtype), value.to(query.dtype)
    if how.sink and mask is not None:
        key, value = (pad(x, (0, _SINK_WIDTH, 0, 1)) for x in (key, value))
        key[..., -1, -1] = 1
        mixed = _sdpa(query, key, value, pad(mask, (0, 1)), how._replace(sink=False))
        return mixed[..., :-_SINK_WIDTH]
    if key.shape[1] != query.shape[1]:
        key, value = (x.expand(-1, query.shape[1], -1, -1) for x in (key, value))
    if mask is None or not how.softcap:
        causal = mask is None
        return scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=how.scale)
    scores = query @ key.mT * ((how.scale or query.shape[-1] ** -0.5) / how.softcap)
    scores = torch.tanh(scores) * how.softcap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
