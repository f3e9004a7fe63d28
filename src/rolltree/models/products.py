"""Matrix products through oneDNN, which on AMD's CPUs is a fifth quicker than torch's default."""

import torch
from torch import Tensor


def on_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's `linear`, but unknown to autograd."""
    if on_onednn(weight) and x.numel():
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias).contiguous()
