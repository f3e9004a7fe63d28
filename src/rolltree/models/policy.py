"""A transformers model, run on a prefix tree where its architecture allows, or row by row."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from transformers import Cache, GenerationConfig

from rolltree.chat.template import Chat
from rolltree.episodes.record import Span
from rolltree.errors import InputError
from rolltree.models import attention
from rolltree.models.attention import KVStore, TreeAttention
from rolltree.models.config import QUANTIZATION_RECORD
from rolltree.models.fingerprint import BASE_RECORD
from rolltree.models.hardware import autocast, fast_bfloat16, spare_bytes, to_device
from rolltree.models.kernels import Options
from rolltree.models.memory import TokenBytes
from rolltree.models.microbatches import PrefixKV
from rolltree.models.recurrence import Recurrence, StateStore, follow_trees, recurrent_layers
from rolltree.models.segments import Segments
from rolltree.models.tree import Branch, Ints, Row, Tree
from rolltree.models.vision import Vision

_EXACT_LOGITS = 256
_GATHERED_WEIGHTS, _GATHERED_IN_CPU_CACHE = 1 << 22, 1 << 18


class Policy:
    """The one model that both the engine and the trainer use.

    A forward pass gives *states*, one for each index asked for, and `logits` reads them out. On a
    tree they are hidden states. Row by row they are the logits of the model's own forward pass.
    """

    def __init__(
        self,
        network: Any,
        chat: Chat,
        device: torch.device,
        compute_dtype: torch.dtype,
        *,
        train_vision: bool = False,
    ) -> None:
        self.network = network.eval()
        """The transformers model, or the peft model around it. This is what is saved."""
        self.has_adapter = hasattr(network, "peft_config")
        self.model = network.get_base_model() if self.has_adapter else network
        self.chat = chat
        self.config = self.model.config.get_text_config()
        self.decoder = self.model.get_decoder()
        self.head = self.model.get_output_embeddings()
        self.device, self.compute_dtype = device, compute_dtype
        self.vision = (
            Vision(self.model, chat.images, train_vision, compute_dtype) if chat.images else None
        )
        self.own_embeddings: dict[str, Tensor] | None = None
        """Set where an adapter brings embeddings that its base model lacks."""
        self.base_fingerprint: str | None = None
        """Of the weights under an adapter in training, as they were when they were loaded."""
        self.quantization: Any = None
        """The `BitsAndBytesConfig` of frozen weights in 4 bits."""
        self.deterministic = False
        """The size of a batch or a cache may not depend on the memory that happens to be free."""
        self.fitting_tokens: int | None = None
        """The size of micro-batch that has fitted, after a larger one ran out of memory."""
        self.version = 0
        """The updates that the weights have had."""
        self.revision = 0
        """Rises with every change of the weights, also when an earlier version is loaded."""
        self.on_tree = False
        self.sharded = False
        """Whether each rank holds only a part of the decoder's layers."""
        self.free_sampler: Callable[[], None] | None = None
        """Set while an engine holds memory between two samplings, for training to take back."""
        self.takes_positions = "position_ids" in inspect.signature(self.decoder.forward).parameters
        self.recurrent_layers = recurrent_layers(self.decoder)
        for layer in self.recurrent_layers:
            follow_trees(layer)
        self.tree_unsupported_reason: str | None = None
        """Why the model does not run on a tree."""
        self.supports_left_padding = False
        """Off the tree: whether rows that are padded on the left give their own results."""
        self.flash = device.type == "cuda" and fast_bfloat16(device)
        """FlashAttention needs the GPUs that have bfloat16, and has to pass the probe."""
        self.attention_options: dict[torch.nn.Module, Options] = {}
        """What the probe saw each attention layer ask for."""
        if getattr(self.config, "attn_logit_softcapping", None):
            self.config._attn_implementation = "eager"  # sdpa would silently leave the cap out.
        self._plain_attention = self.config._attn_implementation
        self.unsampleable = self._find_unsampleable()
        """Ids without a token, and placeholders. They are barred in sampling and scoring alike."""

    @property
    def max_tokens(self) -> int | None:
        return longest_context(self.config)

    @cached_property
    def batch_tokens(self) -> int:
        """How many tokens go through the model at once, unless the config says otherwise."""
        if (spare := self.spare_bytes()) is None:
            return 1024
        # Gradients, AdamW's two moments and perhaps a reference are still to come.
        trained = (w.to_local() if hasattr(w, "to_local") else w for w in self.trainable().values())
        spare -= 16 * sum(weight.numel() for weight in trained)
        fused = not (self.head.weight.requires_grad or self.sharded) and self.on_tree
        size = self.compute_dtype.itemsize
        return TokenBytes.of(self.decoder, self.config, size, fused=fused).batch_tokens(spare)

    def take_back_memory(self) -> None:
        if self.free_sampler:
            self.free_sampler()

    def spare_bytes(self) -> int | None:
        return None if self.deterministic else spare_bytes(self.device)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def weights_state(self) -> tuple[int, ...]:
        """Differs after any change of the weights, also one that was made in place."""
        return self.revision, *(weight._version for weight in self.network.parameters())

    def save_weights(self, folder: Path, gathered: dict[str, Tensor] | None) -> None:
        """`gathered` stands in for the network's own state, where that is sharded."""
        if not self.has_adapter:
            save_whole_model(self.network, folder, gathered)
            return
        if self.own_embeddings:
            gathered = (gathered or self.network.state_dict()) | self.own_embeddings
        embeds = self.own_embeddings is not None
        self.network.save_pretrained(folder, state_dict=gathered, save_embedding_layers=embeds)
        if self.base_fingerprint:
            (folder / BASE_RECORD).write_text(self.base_fingerprint, encoding="utf-8")
        if self.quantization:
            self.quantization.to_json_file(folder / QUANTIZATION_RECORD)

    def weights_changed(self) -> None:
        self.version, self.revision = self.version + 1, self.revision + 1
        if self.vision:
            self.vision.weights_changed()

    def use_tree(self, on: bool) -> None:
        self.on_tree = on
        chosen = attention.IMPLEMENTATION if on else self._plain_attention
        self.config._attn_implementation = chosen

    @contextmanager
    def row_by_row(self) -> Iterator[None]:
        before = self.on_tree
        self.use_tree(False)
        try:
            yield
        finally:
            self.use_tree(before)

    @property
    def axes(self) -> int:
        """The axes of `position_ids`: 3 with multimodal RoPE, else 1."""
        return self.vision.axes if self.vision else 1

    @property
    def attention_dtype(self) -> torch.dtype:
        """On a CPU attention is a small share of the time, and more exact in float32."""
        return torch.float32 if self.device.type == "cpu" else self.compute_dtype

    def row(self, spans: Iterable[Span]) -> Row:
        axes = self.axes
        pieces: list[Row] = []
        text: list[int] = []
        start = 0
        for span in spans:
            if span.image is None:
                text += span.tokens
                continue
            if not self.vision:
                raise InputError("an episode has an image, and this model reads only text.")
            pieces += [Row.of_text(text, start, axes), self.vision.row(span, start + len(text))]
            text, start = [], int(pieces[-1].positions.max()) + 1
        return Row.join([*pieces, Row.of_text(text, start, axes)])

    def states(
        self,
        rows: Sequence[Row],
        indices: Sequence[Ints],
        start: int = 0,
        store: PrefixKV | None = None,
    ) -> tuple[Tensor, Ints]:
        """The distinct states at `indices` in each row, and the inverse index, as in `np.unique`.

        On a tree, `store` has what the layers keep of the first `start` tokens.
        """
        if not self.on_tree:
            states = torch.cat([self.plain(r, p) for r, p in zip(rows, indices, strict=True)])
            return states, np.arange(len(states))
        tree = Tree.of(rows, start)
        packed = np.concatenate([path[p] for path, p in zip(tree.paths, indices, strict=True)])
        distinct, index = np.unique(packed, return_inverse=True)
        keep = tree.paths[0][-1:].tolist() if store and store.keep else []
        segments = Segments(tree.branches, keep) if self.recurrent_layers else None
        plan = self.attention(tree.branches, store, segments=segments, states=store)
        hidden = self.hidden(tree.packed, plan)
        return hidden[self.tensor(distinct - start)], index

    def attention(
        self,
        branches: Sequence[Branch],
        store: KVStore | None = None,
        paths: Callable[[], Tensor] | None = None,
        *,
        segments: Segments | None = None,
        states: StateStore | None = None,
    ) -> TreeAttention:
        attention = TreeAttention(branches, self.attention_dtype, self.flash, store, paths)
        if self.recurrent_layers:
            attention.recurrence = Recurrence(segments or Segments(branches), self.device, states)
        return attention

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.compute_dtype)

    def hidden(self, packed: Row, tree_attention: TreeAttention) -> Tensor:
        if self.vision and self.vision.two_way and packed.images:
            tree_attention.open_images(packed, self.vision.two_way, self.device)
        with self.autocast():
            inputs = self._inputs(packed)
            output = self.decoder(**inputs, use_cache=False, tree_attention=tree_attention)
        return output[0][0]

    def plain(self, row: Row, indices: Ints) -> Tensor:
        """The logits of the model's own forward pass over one row."""
        with self.autocast():
            kept = len(row) - int(indices.min())
            output = self.model(**self._inputs(row), use_cache=False, logits_to_keep=kept)
        return output.logits[0, self.tensor(indices - len(row))]

    def batched(
        self, rows: Sequence[Row], cache: dict[str, Cache], mask: Tensor | None
    ) -> tuple[Tensor, dict[str, Cache]]:
        """The model's own last logits for rows of one length, which follow what is in `cache`."""
        with self.autocast():
            inputs = {
                name: x.unflatten(-1, (len(rows), -1)).squeeze(-3)
                if name == "position_ids"
                else x[0].unflatten(0, (len(rows), -1))
                for name, x in self._inputs(Row.join(rows)).items()
            }
            output = self.model(
                **inputs, **cache, attention_mask=mask, use_cache=True, logits_to_keep=1
            )
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return output.logits[:, -1], caches

    def logits(self, states: Tensor, ids: Tensor | None = None) -> Tensor:
        """Float32 logits of the whole vocabulary, or of `ids` alone."""
        if not self.on_tree:
            logits = states.float().clone() if ids is None else states[:, ids].float()
        elif ids is None or type(self.head) is not torch.nn.Linear:
            with self.autocast():
                logits = self.head(states)
            if logits.dtype != torch.float32 and type(self.head) is torch.nn.Linear:
                self._recompute_top_logits((logits := logits.float()).detach(), states.detach())
            logits = self._scaled(logits if ids is None else logits[:, ids])
        else:
            bias = None if self.head.bias is None else self.head.bias[ids].float()
            logits = self._scaled(linear(states.float(), self.head.weight[ids].float(), bias))
        if ids is None and len(self.unsampleable):
            # Detached, or autograd would copy all logits. A probability of 0 has no gradient.
            logits.detach().index_fill_(1, self.unsampleable, -torch.inf)
        return logits

    def tensor(self, values: Any) -> Tensor:
        return to_device(values, self.device)

    @torch.no_grad()
    def _recompute_top_logits(self, logits: Tensor, states: Tensor) -> None:
        """bfloat16 rounds a logit near 20 to an eighth, which is most of its whole error in a
        log-probability. So the largest of each row are computed again in float32.
        """
        count, bias = min(_EXACT_LOGITS, logits.shape[1]), self.head.bias
        gathered = _GATHERED_IN_CPU_CACHE if logits.is_cpu else _GATHERED_WEIGHTS
        rows = max(1, gathered // (count * states.shape[1]))
        for part, own in zip(logits.split(rows), states.float().split(rows), strict=True):
            top = part.topk(count, sorted=False).indices
            exact = (embedding(top, self.head.weight).float() @ own[:, :, None])[..., 0]
            part.scatter_(1, top, exact if bias is None else exact + bias[top])

    def _scaled(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        scale = getattr(self.config, "logit_scale", None) or 1
        if (scale := scale / (getattr(self.config, "logits_scaling", None) or 1)) != 1:
            logits = logits * scale
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def _inputs(self, row: Row) -> dict[str, Tensor]:
        tokens, positions = self.tensor(row.tokens), self.tensor(row.positions)
        inputs = {"position_ids": positions if len(positions) == 1 else positions[:, None]}
        if self.vision and row.images and (row.features >= 0).any():
            return inputs | self.vision.inputs(row, tokens[None])
        return inputs | {"input_ids": tokens[None]}

    def _find_unsampleable(self) -> Tensor:
        width = self.head.weight.shape[0]
        barred = set(range(width)) - set(self.chat.tokenizer.get_vocab().values())
        if self.chat.images:
            barred.add(self.chat.images.placeholder_id)
        for name in ("image_token_id", "video_token_id", "audio_token_id"):
            if isinstance(token := getattr(self.model.config, name, None), int):
                barred.add(token)
        return self.tensor(sorted(token for token in barred if token < width)).long()


def save_whole_model(model: Any, folder: Path, state: dict[str, Tensor] | None = None) -> None:
    """transformers refuses to save some generation configs that it loads, such as a `temperature`
    without `do_sample`. Servers read these in different ways, so they are written unchanged.
    """
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state)
    finally:
        model.generation_config = own
    own.to_json_file(folder / "generation_config.json")


def longest_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length LongRoPE rescales every position, which invalidates the KV cache.
        return rope.get("original_max_position_embeddings")
    return getattr(config, "max_position_embeddings", None)
