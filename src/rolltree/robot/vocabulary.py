"""A robot's states and actions, added to a model's vocabulary.

Tokens that mean nearly the same start with nearly the same embedding, so that what the model
learns about one carries over to its neighbours.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rolltree._util.files import atomic
from rolltree.actions import ActionTokenizer
from rolltree.errors import InputError
from rolltree.models.config import ModelConfig
from rolltree.models.loading import load_policy
from rolltree.robot.codec import RobotCodec

_FREQUENCIES = (0.5, 1.0, 2.0, 4.0)


def add_robot_tokens(config: ModelConfig, codec: RobotCodec, folder: Path, seed: int) -> None:
    """Save a copy of a pretrained model, with the codec's tokens added."""
    whole = {"lora_rank": 0, "dtype": "float32", "compute_dtype": "float32", "quantize": None}
    policy = load_policy(config.model_copy(update=whole))
    if codec.camera and not policy.vision:
        raise InputError(f"model.name: {config.name} cannot see. Name a vision-language model.")
    torch.manual_seed(seed)
    extend_vocabulary(policy.model, policy.chat.tokenizer, codec)
    with atomic(folder) as scratch:
        policy.model.save_pretrained(scratch)
        policy.chat.save(scratch)
        codec.save(scratch)


@torch.no_grad()
def extend_vocabulary(model: Any, tokenizer: Any, codec: RobotCodec) -> None:
    columns = codec.states.tokens() if codec.states else []
    added = [*codec.action_tokens, *(text for column in columns for text in column)]
    known = len(tokenizer)
    tokenizer.add_tokens([transformers.AddedToken(text, normalized=False) for text in added])
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for table in (outputs, inputs):
        mean, spread = table[:known].mean(0), table[:known].std(0)
        new = table[known : len(tokenizer)]
        new.copy_(mean + spread * torch.randn_like(new))
        if isinstance(codec.chunks, ActionTokenizer) and codec.own_positions:
            own = tokenizer.convert_tokens_to_ids(codec.action_tokens[codec.chunks.vocab_size :])
            phrases = _phrase_embeddings(codec.chunks, codec.own_positions, len(mean))
            table[own] = mean + spread * phrases.to(table)
    for column in columns:
        curve = _waves(torch.linspace(-1, 1, len(column)))
        curve = curve @ torch.randn(curve.shape[1], len(mean))
        curve = (curve / curve.std()).to(inputs)
        inputs[tokenizer.convert_tokens_to_ids(column)] = mean + spread * curve


def _phrase_embeddings(chunks: ActionTokenizer, positions: int, width: int) -> Tensor:
    """A phrase's embedding is a sum over the coefficients that it sets, each a smooth function of
    its value. A phrase's logit is then a sum of one opinion about each coefficient.
    """
    meanings = np.concatenate([chunks.meanings(position) for position in range(positions)])
    embeddings = torch.zeros(len(meanings), width)
    for column in torch.from_numpy(meanings).float().T:
        known = ~column.isnan()
        # Coarse coefficients span more quantiser steps, and get more of the embedding.
        if (reach := column[known].abs().quantile(0.98)) > 1:
            waves = _waves(column[known] / reach)
            embeddings[known] += reach.sqrt() * waves @ torch.randn(waves.shape[1], width)
    embeddings /= embeddings.std().clamp(min=1e-6)
    starts = torch.randn(positions, width).repeat_interleave(chunks.vocab_size, 0)
    return embeddings + 0.5 * starts + 0.03 * torch.randn_like(embeddings)


def _waves(values: Tensor) -> Tensor:
    """Features of values near -1 to 1, which change little when the value does."""
    place, waves = values[:, None], torch.tensor(_FREQUENCIES)
    angles = torch.pi * place * waves
    return torch.cat(
        [place**0, 2 * place, angles.sin() / (1 + waves), angles.cos() / (1 + waves)], 1
    )
