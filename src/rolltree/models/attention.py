"""Attention that follows a tree's branches, for sampling and training alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rolltree.models import kernels
from rolltree.models.hardware import to_device
from rolltree.models.kernels import Kernel, Options
from rolltree.models.recurrence import Recurrence
from rolltree.models.tree import Branch, Row

IMPLEMENTATION = "rolltree"
# Copying this many keys in each layer costs less than planning a pass without copies.
_FEW_KEYS = 4096

KVStore = Callable[[torch.nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's new keys and values, and returns all that it holds: (slots, heads, width)."""


@dataclass
class TreeAttention:
    """Which tokens see which, for all the layers of one forward pass."""

    branches: Sequence[Branch]
    dtype: torch.dtype = torch.float32
    flash: bool = True
    """Whether FlashAttention may be used, where the device has it."""
    store: KVStore | None = None
    paths: Callable[[], Tensor] | None = None
    """Gives the branches' slots from the device, (branches, longest path), if they are there."""
    recurrence: Recurrence | None = None
    """The same tree, for the layers that are recurrent."""
    options: dict[torch.nn.Module, Options] = field(default_factory=dict)
    """What each layer has asked for."""
    _kernels: dict[bool, Kernel] = field(default_factory=dict)
    _images: list[tuple[slice, Tensor]] = field(default_factory=list)
    _two_way: Callable[[Options], bool] | None = None

    def open_images(
        self, packed: Row, layers: Callable[[Options], bool], device: torch.device
    ) -> None:
        """In those `layers`, let an image's tokens see each other. No branch may end inside one."""
        self._two_way, first = layers, 0
        for branch in self.branches:
            inside = packed.features[first : first + branch.new] >= 0
            edges = np.flatnonzero(np.diff(inside, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                path = branch.path[: len(branch.path) - branch.new + stop]
                self._images.append((slice(first + start, first + stop), to_device(path, device)))
            first += branch.new

    def __call__(
        self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        """Each tensor is (tokens, heads, width)."""
        self.options[layer] = options
        # Keys that get a gradient stay in float32, as all the branches below them add to it.
        kept = torch.float32 if torch.is_grad_enabled() else self.dtype
        if not query.dtype == key.dtype == value.dtype == kept == self.dtype:
            query, key, value = query.to(self.dtype), key.to(kept), value.to(kept)
        if self.store:
            key, value = self.store(layer, key, value)
        flash = self.flash and kernels.has_varlen(query, value, options)
        if flash not in self._kernels:
            self._kernels[flash] = self._plan(query.device, len(key), flash)
        mixed = self._kernels[flash](query, key, value, options)
        if self._images and self._two_way and self._two_way(options):
            mixed = mixed.clone()
            for tokens, path in self._images:
                mixed[tokens] = kernels.both_ways(query[tokens], key, value, path, options)
        return mixed

    def _plan(self, device: torch.device, slots: int, flash: bool) -> Kernel:
        """`Varlen` and `Padded` copy a prefix for each branch below it. `Blocks` does not."""
        lengths, new = [len(b.path) for b in self.branches], sum(b.new for b in self.branches)
        copied = sum(lengths) if flash else max(lengths) * len(lengths)
        # On a CPU, the engine has decided by giving `paths`.
        if device.type == "cpu" or copied <= 2 * slots + 4 * new + _FEW_KEYS:
            if flash:
                return kernels.Varlen(self.branches, device, self.paths() if self.paths else None)
            if self.paths and new == len(lengths):
                return kernels.Padded(self.branches, self.paths())
        return kernels.Blocks(self.branches, device)


def _attend(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: TreeAttention,
    **given: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: (1, heads, tokens, width) in, and (1, tokens, heads, width) out."""
    if attention_mask is not None:
        raise NotImplementedError("attention with a mask of the model's own")
    if given.get("position_bias") is not None:
        raise NotImplementedError("attention with position_bias")
    options = Options(given.get("sliding_window"), given.get("scaling"), given.get("softcap"))
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if (sinks := given.get("s_aux")) is not None:
        query, options = kernels.with_sinks(query, sinks, options)
    with torch.autocast(query.device.type, enabled=False):
        return tree_attention(layer, query, key, value, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
