"""The device, the dtypes to use on it, and what fits in its memory."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from rolltree.errors import InputError, RunError, describe
from rolltree.models.config import ModelConfig

log = logging.getLogger(__name__)

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


class OutOfMemory(RunError):
    """What the failed work held is free again."""


class Hardware(NamedTuple):
    device: torch.device
    weight_dtype: torch.dtype
    compute_dtype: torch.dtype


def choose_hardware(
    config: ModelConfig, published: torch.dtype | None = None, *, fits_float16: bool = True
) -> Hardware:
    """`published` is the dtype of the model's own files."""
    name = config.device
    if name == "auto":
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.zeros(1, device=for_this_rank(torch.device(name))).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = describe(error).split(". ")[0]
        raise InputError(f"model.device: cannot use {name}: {cause}") from error
    quickest = torch.float16 if device.type == "cuda" and fits_float16 else torch.float32
    # Rounding a model that was trained in float32 would take back much of that training.
    if (device.type == "cuda" or published == torch.bfloat16) and fast_bfloat16(device):
        quickest = torch.bfloat16
    return Hardware(device, *choose_dtypes(config, quickest))


def choose_dtypes(config: ModelConfig, quickest: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Of the weights, and of the products."""
    stored, asked = config.dtype, config.compute_dtype
    if stored.endswith("16") and asked not in ("auto", stored):
        raise InputError(f"model.compute_dtype: {asked} needs model.dtype=auto or float32.")
    if stored == "float16" and not config.lora_rank:
        raise InputError("model.dtype: AdamW fails in float16. Set model.compute_dtype instead.")
    if stored == "bfloat16" and not config.lora_rank:
        log.warning("Training all weights in bfloat16 rounds small updates away.")
    named = stored if asked == "auto" else asked
    products = getattr(torch, named, quickest if config.lora_rank else torch.float32)
    # Weights that are trained stay in float32, or their small updates would be rounded away.
    return getattr(torch, stored, products if config.lora_rank else torch.float32), products


def for_this_rank(device: torch.device) -> torch.device:
    """Under torchrun, any GPU means the rank's own. A bare `cuda` is GPU 0 in each new thread."""
    if device.type == "cuda" and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK") or device.index or 0))
    return device


def fast_bfloat16(device: torch.device) -> bool:
    """Whether products in bfloat16 beat those in float32. Intel's CPUs need AMX for that: their
    AVX-512 instruction for bfloat16 reaches half the rate of float32, where AMD's doubles it.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    has = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(has.get("amx_bf16") or (has.get("avx512_bf16") and has.get("sse4a")))


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def round_stochastically(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """From float32 to 16 bits, up or down so that the mean is exact, and alike in every call.

    Rounding to the nearest value would take a slightly trained weight back to where it began.
    """
    if weight.dtype != torch.float32 or not (dropped := _DROPPED_BITS.get(dtype)):
        return weight
    chance = torch.Generator().manual_seed(weight.numel())
    noise = torch.randint(1 << dropped, weight.shape, generator=chance, dtype=torch.int32)
    bits = noise.to(weight.device).add_(weight.view(torch.int32)).bitwise_and_(-1 << dropped)
    return bits.view(torch.float32).to(dtype)


def spare_bytes(device: torch.device) -> int | None:
    """The memory of a GPU that no tensor of this process, and no other process, holds."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def host_bytes() -> int:
    """This rank's share of the machine's memory, or of its container's. Unlike what is free, that
    is the same when a run is resumed.
    """
    files = (
        Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
    )
    texts = (file.read_text().strip() for file in files if file.exists())
    total = min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])
    return total // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def to_device(values: Any, device: torch.device) -> Tensor:
    """A copy that does not wait for the work that the device has queued."""
    return torch.tensor(values).to(device, non_blocking=device.type == "cuda")


def to_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """A GPU's usual kernels add up in whatever order their threads finish."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def within_memory(advice: str) -> Iterator[None]:
    """`advice` names the settings that bound the memory of what runs inside."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error) and "allocate memory" not in str(error):
            raise
        traceback.clear_frames(error.__traceback__)  # Their variables hold the activations.
        raise OutOfMemory(f"the device is out of memory. {advice}.") from error
