"""Layers for sampling on a CPU: LoRA merged in, and weights laid out for oneDNN once.

Decoding multiplies a few rows by every weight. A plain product spends most of that time on
rearranging the weight, again for each token. What is left is the cost of many small calls, so
layers that read one input, or follow each other, become one call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rolltree.models.layers import Projection, gated_layers, is_rms_norm, projections
from rolltree.models.overrides import Forwards
from rolltree.models.policy import Policy
from rolltree.models.products import on_onednn

# The packed weights are a second copy of the model.
_MAX_PARAMETERS = 2_000_000_000
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")


@torch.no_grad()
def packed_forwards(policy: Policy) -> Forwards:
    """Forward functions for the weights as they are now; none where packing would not pay."""
    if not on_onednn(policy.head.weight) or policy.model.num_parameters() > _MAX_PARAMETERS:
        return {}
    left = projections(policy.decoder) | projections(policy.head)
    forwards: dict[torch.nn.Module, Callable[..., Any]] = {}
    for module in policy.decoder.modules():
        gated: list[Any] = gated_layers(module)
        siblings: list[Any] = [getattr(module, name, None) for name in _ATTENTION_INPUTS]
        if gated and all(layer in left for layer in gated):
            gate, up, down = (_Packed(left.pop(layer)) for layer in gated)
            forwards[module] = partial(_gated_mlp, gate, up, down)
        elif all(layer in left for layer in siblings) and _alike([left[s] for s in siblings]):
            together = _Together([left.pop(layer) for layer in siblings])
            forwards |= {layer: partial(together, n) for n, layer in enumerate(siblings)}
        elif is_rms_norm(module):
            settings = {"weight": module.weight, "eps": module.variance_epsilon}
            forwards[module] = partial(
                torch.rms_norm, normalized_shape=module.weight.shape, **settings
            )
    return forwards | {layer: _Packed(p) for layer, p in left.items()}


class _Packed:
    """Projections of one input, side by side."""

    def __init__(self, *parts: Projection) -> None:
        merged = [
            p.weight
            if p.down is None or p.up is None
            else p.weight.addmm(p.up, p.down, alpha=p.scale)
            for p in parts
        ]
        biases = [p.bias for p in parts if p.bias is not None]
        weight = torch.cat(merged) if len(merged) > 1 else merged[0]
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        self.bias = torch.cat(biases) if biases else None

    def __call__(self, x: Tensor, then: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, then, [], "")


class _Together:
    def __init__(self, parts: list[Projection]) -> None:
        self._packed, self._widths = _Packed(*parts), [len(p.weight) for p in parts]
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def __call__(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self._packed(x).split_with_sizes(self._widths, -1)))
        self._input = x if len(self._outputs) > 1 else None
        return self._outputs.pop(index)


def _alike(parts: list[Projection]) -> bool:
    return len({(p.weight.shape[1], p.bias is None) for p in parts}) == 1


def _gated_mlp(gate: _Packed, up: _Packed, down: _Packed, x: Tensor) -> Tensor:
    active = gate(x, "swish")
    return down(torch.ops.mkldnn._linear_pointwise.binary(x, active, up.weight, up.bias, "mul"))
