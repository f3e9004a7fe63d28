"""The learning rate where the config gives none."""

import math
import statistics
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolltree.models.policy import Policy

_LARGE_WEIGHTS, _FULL_RATE_STEPS = 0.18, 20
_SAMPLED_LAYERS = 15
_SCRATCH_WIDTH = 160


def is_from_scratch(policy: "Policy") -> bool:
    return getattr(policy.config, "from_scratch", False)


def model_factor(policy: "Policy") -> float:
    """AdamW moves each weight by about the rate, whatever its size. So one rate does ten times as
    much to Granite, whose weights are about 0.02 as most models' are, as to SmolLM2.
    """
    import torch
    from peft.utils.integrations import dequantize_module_weight

    if is_from_scratch(policy):  # It has no pretraining to preserve.
        return _SCRATCH_WIDTH / policy.config.hidden_size
    layers = [
        module
        for name, module in policy.decoder.named_modules()
        if getattr(dict(module.named_parameters(recurse=False)).get("weight"), "ndim", 0) == 2
        and not (isinstance(module, torch.nn.Embedding) or "lora_" in name)
    ]
    sizes = []
    for layer in layers[:: math.ceil(len(layers) / _SAMPLED_LAYERS)]:
        weight: Any = dequantize_module_weight(layer).detach()
        weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        sizes.append(weight[:256].float().square().mean().sqrt().item())
    # Rounded, so that a run resumes at the same rate on any device.
    factor = float(f"{min(statistics.median(sizes) / _LARGE_WEIGHTS, 1):.2g}")
    return factor if policy.has_adapter else factor / 10


def scaled_rate(first_rate: float, step: int, useful_share: float) -> float:
    """`first_rate` is for the first steps, on groups whose rewards all differ."""
    # This decay needs no last step, so a run that is extended goes on as a longer one would.
    rate = first_rate * math.sqrt(_FULL_RATE_STEPS / max(step, _FULL_RATE_STEPS))
    # AdamW would move as far on one group as on many, and learn that group's answer for all.
    return rate * math.sqrt(useful_share)
