"""The memory that a config needs, calculated from the shapes of its model's weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from rolltree.config import Config
from rolltree.models.hardware import choose_dtypes
from rolltree.models.memory import FEWEST_TOKENS, TokenBytes
from rolltree.models.policy import longest_context
from rolltree.models.quantized import quantization_of
from rolltree.rollout.setup import window_size

# 4 bits, and a scale in float32 for every 64 weights.
_NF4_BYTES = 0.5 + 4 / 64
# CUDA's context, or on a CPU, Python with its libraries.
_RUNTIME_BYTES = 0.6e9
_SHORTEST_WINDOW = 1024


class Machine(NamedTuple):
    memory: float
    quickest: torch.dtype
    """Its default for products under LoRA."""
    is_gpu: bool


class Footprint(NamedTuple):
    least: float
    """The bytes without which the longest session cannot run."""
    peak: float
    """With a full cache, or with full micro-batches of the longest sessions."""


def footprint(outline: Any, config: Config, machine: Machine) -> Footprint:
    """`outline` is the model on the meta device."""
    text, model = outline.config.get_text_config(), config.model
    stored, size = (dtype.itemsize for dtype in choose_dtypes(model, machine.quickest))
    linear = [
        layer.weight.shape
        for layer in outline.get_decoder().modules()
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D)
    ]
    count, products = outline.num_parameters(), sum(shape.numel() for shape in linear)
    resident = _RUNTIME_BYTES + count * stored
    if quantization_of(model, outline.config):
        resident -= products * (stored - _NF4_BYTES)
    if model.lora_rank:
        # LoRA, its reference, its gradient, AdamW's two moments, and a copy for the products.
        resident += (20 + size) * model.lora_rank * sum(map(sum, linear))
    else:
        resident += count * (12 + 4 * config.train.build_algorithm().needs_reference())

    token = TokenBytes.of(outline.get_decoder(), text, size, fused=model.lora_rank > 0)
    window, spare = window_size(config, longest_context(text)), int(machine.memory - resident)
    if not machine.is_gpu:
        # Freed memory is used again, so only one micro-batch adds to the weights.
        least = resident + (config.train.micro_batch_tokens or 1024) * token.activations
        return Footprint(least, least)
    # What a long row holds on the GPU: its last hidden states, and one layer's keys and values.
    long_row = window * (12 * text.hidden_size + 10 * token.cache // text.num_hidden_layers)
    samples = config.train.on_policy or (config.has_env and config.eval.episodes)
    session = window * token.cache * bool(samples)
    cache = (config.rollout.cache_mb or 0) * 2**20 or spare / 2
    tokens = config.train.micro_batch_tokens or token.batch_tokens(spare)
    least = max(session, min(tokens, FEWEST_TOKENS) * token.update + long_row)
    peak = max(least, cache * bool(samples), tokens * token.update + long_row)
    return Footprint(resident + least, resident + peak)


def advice(outline: Any, config: Config, machine: Machine) -> str:
    """The fewest changes with which the config would fit."""
    for changes in _changes(config):
        tables = {name: getattr(config, name) for name in ("model", "context")}
        for key, value in changes.items():
            table, name = key.split(".")
            tables[table] = tables[table].model_copy(update={name: value})
        if footprint(outline, config.model_copy(update=tables), machine).least <= machine.memory:
            return f"Set {' and '.join(f'{key}={value}' for key, value in changes.items())}."
    return "Choose a smaller model.name, or shard it with train.parallel=fsdp under torchrun."


def _changes(config: Config) -> Iterator[dict[str, Any]]:
    changes: dict[str, Any] = {}
    if not config.model.lora_rank:
        yield (changes := {"model.lora_rank": 8})
    if not config.model.quantize:
        yield (changes := changes | {"model.quantize": "nf4"})
    window = config.context.max_tokens or 16_000
    while (window := window // 2) >= _SHORTEST_WINDOW // 2:
        yield changes | {"context.max_tokens": window}
