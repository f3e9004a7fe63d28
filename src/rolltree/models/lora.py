"""Giving a model a new LoRA adapter, and saying which weights are trained."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers

from rolltree.errors import InputError, describe
from rolltree.models import families
from rolltree.models.config import ModelConfig
from rolltree.models.quantized import shape_of_weight


def add_lora(model: Any, config: ModelConfig, seed: int, *, sees: bool) -> Any:
    from peft import LoraConfig, get_peft_model

    layers = set((model if config.train_vision else model.get_decoder()).modules())
    layers.discard(model.get_output_embeddings())
    linear = {
        name: module
        for name, module in model.named_modules()
        if module in layers and isinstance(module, torch.nn.Linear | transformers.Conv1D)
        if families.takes_lora(model.config, name)
    }
    if config.lora_modules:
        linear = {name: linear[name] for name in _chosen(linear, config.lora_modules)}
    experts = list(stacked_experts(model)) if config.lora_experts else None
    if experts == [] and not any("experts" in name for name in linear):
        raise InputError(f"model.lora_experts: {type(model).__name__} has no experts.")
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,  # type: ignore[arg-type]
        target_modules=list(linear),
        target_parameters=experts or None,
        fan_in_fan_out=any(isinstance(m, transformers.Conv1D) for m in linear.values()),
        # peft has no task for vision-language models. Without one, it records the model's class.
        task_type=None if sees else "CAUSAL_LM",
    )
    torch.manual_seed(seed)
    try:
        network = get_peft_model(model, lora)
    except ValueError as error:
        raise InputError(f"model.name: peft cannot give it LoRA: {describe(error)}") from error
    name_targets_in_full(network)
    return network


def name_targets_in_full(network: Any) -> None:
    """peft shortens its targets to names such as `up_proj`. When it loads the adapter of a mixture
    of experts, it takes such a name to mean the experts too, and their weights do not fit.
    """
    model, adapter = network.get_base_model(), network.peft_config["default"]
    if stacked_experts(model) and adapter.peft_type == "LORA":
        layers = ((name, m) for name, m in model.named_modules() if hasattr(m, "lora_A"))
        adapter.target_modules = {name for name, m in layers if not hasattr(m, "parameter_name")}


def stacked_experts(model: Any) -> dict[str, torch.nn.Parameter]:
    """transformers keeps a layer's experts as (experts, rows, columns), not as linear layers."""
    weights = model.named_parameters()
    return {name: w for name, w in weights if w.ndim == 3 and "experts" in name.split(".")}


def describe_trained(model: Any) -> str:
    weights = dict(model.named_parameters())
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    count, total = (sum(shape_of_weight(w).numel() for w in x.values()) for x in (trained, weights))
    if count == total:
        return f"Training all {total:,} weights."
    adapted = {name: m for name, m in model.named_modules() if hasattr(m, "lora_A")}
    if not adapted:
        return f"Training {count:,} of {total:,} weights."
    kinds = _kinds(
        f"experts.{part}" if (part := getattr(m, "parameter_name", None)) else name.split(".")[-1]
        for name, m in adapted.items()
    )
    text = f"Training {count:,} of {total:,} weights: LoRA on {kinds}."
    # peft moves what it adapts into a `base_layer`.
    if frozen := sum(w.numel() for n, w in stacked_experts(model).items() if "base_layer" not in n):
        text += f" The experts, {frozen / total:.0%} of the weights, are frozen:"
        text += " model.lora_experts=true gives them LoRA in a new adapter."
    return text


def _chosen(names: Iterable[str], endings: list[str]) -> list[str]:
    found = {end: [name for name in names if f".{name}".endswith(f".{end}")] for end in endings}
    if missing := [end for end, matches in found.items() if not matches]:
        kinds = _kinds(name.split(".")[-1] for name in names)
        raise InputError(f"model.lora_modules: no linear layer {missing[0]}. It has {kinds}.")
    return [name for matches in found.values() for name in matches]


def _kinds(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
