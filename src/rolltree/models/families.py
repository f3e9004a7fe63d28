"""What is particular to a family of models. The rest of the package treats them all alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils.quantization_config import Mxfp4Config

from rolltree.models.kernels import Options


def loading_options(architecture: Any) -> dict[str, Any]:
    """gpt-oss is published in MXFP4, whose kernels have no backward pass."""
    quantized = getattr(architecture, "quantization_config", None) or {}
    if quantized.get("quant_method") == "mxfp4":
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {}


def fits_float16(architecture: Any) -> bool:
    """The activations of the others pass float16's largest number."""
    return not architecture.model_type.startswith(("gemma", "glm4", "gpt_oss", "plamo"))


def takes_lora(architecture: Any, name: str) -> bool:
    """Mamba's mixer reads some weights directly, which would bypass an adapter, and peft refuses
    Falcon-H1's for that reason. Llama 4's router is a linear layer in name only.
    """
    if architecture.model_type == "falcon_h1" and name.endswith(".out_proj"):
        return False
    return not name.endswith(("mixer.out_proj", "mixer.dt_proj", "feed_forward.router"))


def images_attend_both_ways(architecture: Any) -> Callable[[Options], bool] | None:
    """Tells the layers in which an image's tokens also see its later ones, if there are any."""
    if architecture.model_type == "gemma3":
        return lambda _: True
    if getattr(architecture.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return lambda options: options.window is not None  # Gemma 4
    return None


def image_features(output: Any) -> Tensor:
    """(placeholders, uses, width), from `get_image_features`. The first use is as embeddings.
    Qwen3-VL adds further ones to the output of its first layers.
    """
    uses = [output.pooler_output, *(output.get("deepstack_features") or ())]
    return torch.stack([torch.cat([x.reshape(-1, x.shape[-1]) for x in use]) for use in uses], 1)


def image_inputs(decoder: Any, tokens: Tensor, index: Tensor, features: Tensor) -> dict[str, Any]:
    """The decoder's inputs for `tokens`, (1, n), with these features in the places of `index`."""
    inputs: dict[str, Any] = {}
    # The placeholder may lie outside the embeddings. Gemma 4 reads the pad token in its place.
    tokens = tokens.index_fill(1, index, getattr(decoder.config, "pad_token_id", None) or 0)
    if getattr(decoder, "hidden_size_per_layer_input", None):
        inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(tokens, None)
    embeddings = decoder.get_input_embeddings()(tokens)
    first, *deeper = features.to(embeddings.dtype).unbind(1)
    if deeper:
        mask = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(1, index, True)
        inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
    return inputs | {"inputs_embeds": embeddings.index_copy(1, index, first[None])}
