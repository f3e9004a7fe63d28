"""Linear layers for sampling on a CPU: LoRA merged in, and weights laid out for oneDNN once.

Decoding multiplies a few rows by every weight. A plain product spends most of that time on
rearranging the weight, again for each token.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rolltree.models.lora import plain_adapter
from rolltree.models.overrides import Forwards
from rolltree.models.policy import Policy

# The packed weights are a second copy of the model.
_MAX_PARAMETERS = 2_000_000_000


@torch.no_grad()
def packed_forwards(policy: Policy) -> Forwards:
    """Forward functions for the weights as they are now; none where packing would not pay."""
    if not (
        policy.device.type == "cpu"
        and policy.model.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and policy.model.num_parameters() <= _MAX_PARAMETERS
    ):
        return {}
    return {
        layer: partial(_product, torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias)
        for root in (policy.decoder, policy.head)
        for layer, weight, bias in _merged_linears(root)
    }


def _merged_linears(module: Any) -> Iterator[tuple[torch.nn.Module, Tensor, Tensor | None]]:
    if adapter := plain_adapter(module):
        base = module.base_layer
        yield module, base.weight.addmm(adapter.up, adapter.down, alpha=adapter.scale), base.bias
    elif type(module) is torch.nn.Linear:
        yield module, module.weight, module.bias
    elif not hasattr(module, "base_layer"):
        for child in module.children():
            yield from _merged_linears(child)


def _product(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
