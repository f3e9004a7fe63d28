"""Frozen layers and their LoRA for training, with fewer passes over memory and less of it kept.

peft builds each layer's update at full width, scales it, and adds it: three passes each way. And
autograd keeps four wide tensors of a gated MLP, of which two are enough.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rolltree.models.layers import Projection, gated_layers, projections
from rolltree.models.overrides import Forwards
from rolltree.models.products import linear

Gradients = tuple[Tensor | None, ...]

_FIELDS = len(Projection._fields)


def fused_forwards(*roots: Any) -> Forwards:
    frozen = {
        layer: p
        for root in roots
        for layer, p in projections(root).items()
        if not (p.weight.requires_grad or (p.bias is not None and p.bias.requires_grad))
        and (p.down is None or p.down.dtype == p.weight.dtype)
    }
    forwards = {layer: partial(_Linear.apply, *p) for layer, p in frozen.items()}
    for module in (module for root in roots for module in root.modules()):
        if (layers := gated_layers(module)) and all(layer in frozen for layer in layers):
            forwards[module] = partial(_GatedMlp.apply, *(x for n in layers for x in frozen[n]))
    return forwards


def _forward(p: Projection, x: Tensor) -> Tensor:
    output = linear(x, p.weight, p.bias)
    if p.down is not None and p.up is not None:
        _rows(output).addmm_(_rows(x) @ p.down.T, p.up.T, alpha=p.scale)
    return output


def _backward(p: Projection, x: Tensor, gradient: Tensor) -> tuple[Gradients, Tensor]:
    """The gradients of the projection's fields, and of its input."""
    gradient = _rows(gradient)
    of_x, of_down, of_up = linear(gradient, p.weight.T), None, None
    if p.down is not None and p.up is not None:
        # BLAS is several times as quick on these thin products with the rank as the first axis.
        of_narrow = (gradient @ p.up.T.contiguous().T).mul_(p.scale)
        of_up = ((_rows(x) @ p.down.T).T @ gradient).mul_(p.scale).T
        of_down = of_narrow.T @ _rows(x)
        of_x.addmm_(of_narrow, p.down)
    return (None, None, of_down, of_up, None), of_x.view(x.shape)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    """Takes the fields of a projection, and then the input."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.projection = Projection(*inputs[:-1])
        ctx.save_for_backward(inputs[-1])
        return _forward(ctx.projection, inputs[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        of_fields, of_x = _backward(ctx.projection, ctx.saved_tensors[0], gradient)
        return *of_fields, of_x


class _GatedMlp(torch.autograd.Function):
    """Takes the fields of the gate, up and down projections, and then the input."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.projections = [Projection(*inputs[n * _FIELDS :][:_FIELDS]) for n in range(3)]
        gate, up = (_forward(p, inputs[-1]) for p in ctx.projections[:2])
        ctx.save_for_backward(inputs[-1], gate, up)
        return _forward(ctx.projections[2], silu(gate).mul_(up))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x, gate, up = ctx.saved_tensors
        active = silu(gate)
        of_down, of_product = _backward(ctx.projections[2], active * up, gradient)
        of_up, of_x = _backward(ctx.projections[1], x, active.mul_(of_product))
        of_active = torch.ops.aten.silu_backward(of_product.mul_(up), gate)
        of_gate, more = _backward(ctx.projections[0], x, of_active)
        return *of_gate, *of_up, *of_down, of_x.add_(more)
