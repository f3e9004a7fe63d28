"""Linear layers for sampling on a CPU: LoRA merged in, and weights laid out for oneDNN once.

Decoding multiplies a few rows by every weight. A plain product spends most of that time on
rearranging the weight, again for each token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rolltree.models.policy import Policy

# The packed weights are a second copy of the model.
_MAX_PARAMETERS = 2_000_000_000


class PackedLinears:
    def __init__(self, policy: Policy) -> None:
        self._forwards: dict[torch.nn.Module, Callable[[Tensor], Tensor]] = {}
        model = policy.model
        if (
            policy.device.type == "cpu"
            and model.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and model.num_parameters() <= _MAX_PARAMETERS
        ):
            self._pack(policy.decoder)
            self._pack(policy.head)

    @contextmanager
    def installed(self) -> Iterator[None]:
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module in self._forwards:
                del vars(module)["forward"]

    @torch.no_grad()
    def _pack(self, module: Any) -> None:
        base = getattr(module, "base_layer", module)
        if type(base) is not torch.nn.Linear:
            for child in module.children():
                self._pack(child)
            return
        weight = base.weight
        if base is not module:
            if not hasattr(module, "lora_A") or module.lora_variant:
                return
            for name in module.active_adapters:
                if module.lora_B[name].bias is not None:
                    return
                down, up = module.lora_A[name].weight, module.lora_B[name].weight
                weight = torch.addmm(weight, up, down, alpha=module.scaling[name])
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        product, bias = torch.ops.mkldnn._linear_pointwise.default, base.bias
        self._forwards[module] = lambda x: product(x, packed, bias, "none", [], "")
