"""LoRA layers that add their update in place.

peft builds each layer's update at full width, scales it, and adds it: three passes over memory
each way, and three large temporaries that fragment the heap.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rolltree.models.overrides import Forwards


class Adapter(NamedTuple):
    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)
    scale: float


def plain_adapter(layer: Any) -> Adapter | None:
    """The adapter of a peft layer, if it is a single ordinary LoRA on an ordinary linear layer."""
    if not hasattr(layer, "lora_A") or type(layer.base_layer) is not torch.nn.Linear:
        return None
    if layer.lora_variant or len(names := layer.active_adapters) != 1:
        return None
    down, up = layer.lora_A[names[0]], layer.lora_B[names[0]]
    return Adapter(down.weight, up.weight, layer.scaling[names[0]]) if up.bias is None else None


def fused_forwards(model: Any) -> Forwards:
    forwards = {}
    for layer in model.modules():
        adapter, base = plain_adapter(layer), getattr(layer, "base_layer", layer)
        if (
            adapter
            and adapter.down.dtype == base.weight.dtype
            and not any(weight.requires_grad for weight in base.parameters())
        ):
            forwards[layer] = partial(_LoraLinear.apply, base.weight, base.bias, *adapter)
    return forwards


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
        x: Tensor,
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        narrow = rows @ down.T
        ctx.save_for_backward(weight, down, up, rows, narrow)
        ctx.scale, ctx.shape = scale, x.shape
        output = torch.nn.functional.linear(x, weight, bias).contiguous()
        output.view(len(rows), -1).addmm_(narrow, up.T, alpha=scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, rows, narrow = ctx.saved_tensors
        gradient = gradient.reshape(len(rows), -1)
        # BLAS is several times as quick on these thin products with the rank as the first axis.
        of_narrow = (gradient @ up.T.contiguous().T).mul_(ctx.scale)
        of_up = (narrow.T @ gradient).mul_(ctx.scale).T
        of_x = None
        if ctx.needs_input_grad[-1]:
            of_x = (gradient @ weight).addmm_(of_narrow, down).view(ctx.shape)
        return None, None, of_narrow.T @ rows, of_up, None, of_x
