"""The model `scratch`: a small Llama from random weights, inside a LLaVA if it has cameras."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rolltree._util.files import atomic
from rolltree.config.robot import RobotConfig
from rolltree.episodes.record import Image
from rolltree.robot.codec import RobotCodec
from rolltree.robot.vocabulary import extend_vocabulary

_ACT, _END, _IMAGE = "<|act|>", "<|end|>", "<|image|>"
_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<|act|>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|act|>{% endif %}"
)
# At the usual 0.02, a few of AdamW's steps would undo the order of the embeddings.
_EMBEDDING_STD = 0.3
# The same holds for the output layer. The small gain before it keeps the first logits moderate.
_OUTPUT_STD, _OUTPUT_GAIN = 3.0, 0.05
# Weaker components than this share of the strongest are mostly the noise of video compression.
_WHITENING_FLOOR = 0.03
_PATCH = 32
_MOST_PATCHES = 8000


def save_scratch_model(
    folder: Path, codec: RobotCodec, settings: RobotConfig, seed: int, frames: Iterable[Image]
) -> None:
    with atomic(folder) as scratch:
        for part in scratch_model(codec, settings, seed, frames):
            part.save_pretrained(scratch)
        codec.save(scratch)


def scratch_model(
    codec: RobotCodec, settings: RobotConfig, seed: int, frames: Iterable[Image]
) -> tuple[Any, Any]:
    """The model, and its tokenizer or processor.

    Its text tokens are learnt from the tasks' words, and its view of images from `frames`.
    """
    tokenizer = _tokenizer(codec)
    shape: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": settings.width,
        "intermediate_size": 2 * settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.width // 32,
        "max_position_embeddings": 16_384,
        "from_scratch": True,  # The default learning rate goes by this.
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    text = transformers.LlamaConfig(**shape)
    model: Any
    if codec.camera:
        model, reader = _with_vision(text, tokenizer, settings.image_size, frames)
    else:
        model, reader = transformers.LlamaForCausalLM(text), tokenizer
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=_EMBEDDING_STD)
    if codec.own_positions:
        torch.nn.init.normal_(model.get_output_embeddings().weight, std=_OUTPUT_STD)
        torch.nn.init.constant_(model.get_decoder().norm.weight, _OUTPUT_GAIN)
    extend_vocabulary(model, tokenizer, codec)
    return model, reader


def _tokenizer(codec: RobotCodec) -> Any:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2048,
        special_tokens=[_END, _ACT, _IMAGE] if codec.camera else [_END, _ACT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(codec.tasks, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )


def _with_vision(text: Any, tokenizer: Any, size: int, frames: Iterable[Image]) -> tuple[Any, Any]:
    """The model and its processor. The vision tower is only a linear map of each patch."""
    tower: dict[str, Any] = {"image_size": size, "patch_size": _PATCH, "vision_use_head": False}
    tower |= {"hidden_size": text.hidden_size, "num_hidden_layers": 1}
    tower |= {"intermediate_size": 1, "num_attention_heads": 1}
    shape: dict[str, Any] = {
        "text_config": text,
        "vision_config": transformers.SiglipVisionConfig(**tower),
        "image_token_index": tokenizer.convert_tokens_to_ids(_IMAGE),
        "image_seq_length": (size // _PATCH) ** 2,
        "vision_feature_layer": -2,  # What goes into the tower's only layer.
        "vision_feature_select_strategy": "full",
        "projector_hidden_act": "linear",
    }
    model: Any = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**shape))
    projector = model.model.multi_modal_projector
    for layer in (projector.linear_1, projector.linear_2):
        torch.nn.init.eye_(layer.weight)
    parts = dict(model.model.vision_tower.named_modules())
    _fit_patches(next(parts[name] for name in parts if name.endswith("embeddings")), frames, size)
    pixels: dict[str, Any] = {"size": {"height": size, "width": size}}
    processor = transformers.LlavaProcessor(
        image_processor=transformers.SiglipImageProcessorPil(**pixels),
        tokenizer=tokenizer,
        patch_size=_PATCH,
        vision_feature_select_strategy="full",
        chat_template=_TEMPLATE,
        image_token=_IMAGE,
    )
    return model, processor


@torch.no_grad()
def _fit_patches(embeddings: Any, frames: Iterable[Image], size: int) -> None:
    """Embed each patch as the principal components of its difference from the usual scene.

    They are whitened, so that a small object counts about as much as the arm. A random map would
    need far more steps of training to find that object.
    """
    places, width = embeddings.position_embedding.weight.shape
    squares = [
        np.asarray(frame.pixels().resize((size, size), PIL.Image.Resampling.BICUBIC))
        for frame in islice(frames, _MOST_PATCHES // places)
    ]
    pixels = torch.from_numpy(np.array(squares)).permute(0, 3, 1, 2) / 127.5 - 1
    patches = torch.nn.functional.unfold(pixels, _PATCH, stride=_PATCH).transpose(1, 2)
    usual = patches.mean(0)
    moving = (patches - usual).flatten(0, 1)
    _, strengths, axes = torch.svd_lowrank(moving, min(width, *moving.shape), niter=4)
    whitening = axes / (strengths + _WHITENING_FLOOR * strengths[0] + 1e-3)
    weights = whitening @ torch.nn.init.orthogonal_(torch.empty(len(strengths), width))
    weights *= _EMBEDDING_STD / (moving @ weights).std().clamp(min=1e-3)
    embeddings.patch_embedding.weight.copy_(weights.T.unflatten(1, (3, _PATCH, _PATCH)))
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight.copy_(
        _EMBEDDING_STD * torch.randn(places, width) - usual @ weights
    )
