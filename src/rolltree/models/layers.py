"""Recognising the layers that have a quicker form, and putting that in their place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.activations import SiLUActivation
from transformers.models.granitemoeshared.modeling_granitemoeshared import GraniteMoeSharedMLP
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from rolltree.models.quantized import is_4bit, is_4bit_layer, joinable_kind

Forwards = Mapping[torch.nn.Module, Callable[..., Any]]


@contextmanager
def overriding(forwards: Forwards) -> Iterator[None]:
    """Replace modules' forward functions inside the block. Their weights and names stay."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own


class Projection(NamedTuple):
    """A linear layer, with its LoRA if it has one."""

    weight: Tensor  # (outputs, inputs), or their bytes if it is in 4 bits
    bias: Tensor | None
    lora_a: Tensor | None = None  # (rank, inputs)
    lora_b: Tensor | None = None  # (outputs, rank)
    scale: float = 0.0


def projection(layer: Any) -> Projection | None:
    """None for all but an ordinary linear layer, bare or under a single ordinary LoRA."""
    if _is_linear(layer):
        return Projection(layer.weight, layer.bias)
    if not hasattr(layer, "lora_A") or not _is_linear(base := layer.base_layer):
        return None
    if layer.lora_variant or len(names := layer.active_adapters) != 1:
        return None
    lora_a, lora_b = layer.lora_A[names[0]], layer.lora_B[names[0]]
    parts = base.weight, base.bias, lora_a.weight, lora_b.weight, layer.scaling[names[0]]
    return Projection(*parts) if lora_b.bias is None else None


def projections(module: Any) -> dict[torch.nn.Module, Projection]:
    if found := projection(module):
        return {module: found}
    children = () if hasattr(module, "base_layer") else module.children()
    return {layer: p for child in children for layer, p in projections(child).items()}


def is_frozen(p: Projection, dtype: torch.dtype) -> bool:
    """Whether nothing but LoRA is trained, and the weight is in `dtype` or in 4 bits."""
    trained = p.weight.requires_grad or (p.bias is not None and p.bias.requires_grad)
    return not trained and (p.weight.dtype == dtype or is_4bit(p.weight))


def can_join(layers: Sequence[Any], found: Mapping[Any, Projection]) -> bool:
    if not all(layer in found for layer in layers):
        return False
    return len({(joinable_kind(found[x].weight), found[x].bias is None) for x in layers}) == 1


def qkv_layers(attention: Any) -> list[Any]:
    return [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj")]


def gated_layers(module: Any) -> list[Any]:
    """The gate, up and down layers of an MLP that does just what Llama's does. Otherwise none.
    Granite has the first two as one layer.
    """
    silu = torch.nn.SiLU | SiLUActivation
    if _runs_as(module, LlamaMLP) and isinstance(module.act_fn, silu):
        return [module.gate_proj, module.up_proj, module.down_proj]
    if _runs_as(module, GraniteMoeSharedMLP) and isinstance(module.activation, silu):
        return [module.input_linear, module.output_linear]
    return []


def is_rms_norm(module: Any) -> bool:
    return _runs_as(module, LlamaRMSNorm)


def _is_linear(layer: Any) -> bool:
    return type(layer) is torch.nn.Linear or is_4bit_layer(layer)


def _runs_as(module: Any, kind: Any) -> bool:
    """transformers copies Llama's layers into other architectures, under other names."""
    ours, theirs = getattr(type(module).forward, "__code__", None), kind.forward.__code__
    parts = ("co_code", "co_names", "co_consts")
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in parts)
