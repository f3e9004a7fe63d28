"""Frozen weights in 4 bits, by bitsandbytes, as in QLoRA."""

import importlib.util
import logging
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from rolltree.errors import InputError
from rolltree.models.config import QUANTIZATION_RECORD, ModelConfig
from rolltree.models.hardware import Hardware
from rolltree.models.hub import json_of


def import_without_remote_kernels() -> None:
    """peft imports bitsandbytes wherever it is installed. That would fetch a kernel from the hub
    and run it: at once on a CPU with bfloat16, and at its first use on a Mac.
    """
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
    if mps := sys.modules.get("bitsandbytes.backends.mps.ops"):
        vars(mps)["_kernel_load_failed"] = True


def quantization_of(config: ModelConfig, architecture: Any) -> Any:
    """The `BitsAndBytesConfig` of the checkpoint, of the adapter's training, or of the key."""
    own = getattr(architecture, "quantization_config", None) or {}
    if own.get("load_in_4bit"):
        return BitsAndBytesConfig.from_dict(own)
    settings = json_of(config.name, QUANTIZATION_RECORD)
    if config.quantize and not settings:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": config.quantize}
    if settings and own:
        raise InputError(f"it is in {own.get('quant_method')} already. Unset model.quantize.")
    return BitsAndBytesConfig.from_dict(settings) if settings else None


def loading_options(quantization: Any, architecture: Any, device: torch.device) -> dict[str, Any]:
    """Weights go straight to the device, which quantises them far faster than a CPU. They are not
    rounded first, so every device and dtype, and the export, get the same 4 bits.
    """
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError("weights in 4 bits need bitsandbytes: pip install 'rolltree[nf4]'")
    options = {"device_map": {"": device}}
    if getattr(architecture, "quantization_config", None):
        return options
    return options | {"quantization_config": quantization, "dtype": architecture.dtype or "auto"}


def set_dtypes(model: Any, architecture: Any, hardware: Hardware) -> None:
    _, stored, products = hardware
    # In float32, a checkpoint's own dequantised values are kept, which may be rounded.
    keeps_values = products == torch.float32 and getattr(architecture, "quantization_config", None)
    for layer in filter(is_4bit_layer, model.modules()):
        layer.compute_dtype, layer.compute_type_is_set = products, True
        # On some CPUs, bitsandbytes would repack the weights for a kernel without a gradient.
        layer.support_avx512bf16_for_cpu = False
        if not keeps_values:
            layer.weight.quant_state.dtype = products
    for weight in model.parameters():
        if weight.dtype == model.config.dtype and not is_4bit(weight):
            weight.data = weight.data.to(stored)
    model.config.dtype = stored


def is_4bit_layer(layer: Any) -> bool:
    return isinstance(layer, torch.nn.Linear) and is_4bit(layer.weight)


def is_4bit(weight: Tensor) -> bool:
    return hasattr(weight, "quant_state")


def shape_of_weight(weight: Any) -> torch.Size:
    return torch.Size(weight.quant_state.shape) if is_4bit(weight) else weight.shape


def joinable_kind(weight: Any) -> Any:
    """Equal for the weights that can lie one below the other in a single matrix."""
    if not is_4bit(weight):
        return weight.shape[1]
    state = weight.quant_state
    if shape_of_weight(weight).numel() % state.blocksize:
        return id(weight)
    return state.shape[1], state.blocksize, state.quant_type, state.dtype


class Matrix4Bit:
    """`data` has the bytes of the `weights`, one below the other."""

    def __init__(self, data: Tensor, weights: Sequence[Any]) -> None:
        from bitsandbytes import functional

        self._data, self._dequantize = data, functional.dequantize_4bit
        first, *others = states = [weight.quant_state for weight in weights]
        self._state = first
        if others:
            scales = [
                functional.dequantize_blockwise(s.absmax, s.state2) + s.offset
                if s.nested
                else s.absmax
                for s in states
            ]
            self._state = functional.QuantState(
                torch.cat(scales),
                torch.Size([sum(state.shape[0] for state in states), first.shape[1]]),
                first.code,
                first.blocksize,
                first.quant_type,
                first.dtype,
            )

    def dequantize(self) -> Tensor:
        return self._dequantize(self._data, self._state)
