"""A vision tower's features and positions for each image."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from rolltree.chat.text import ImageCodec
from rolltree.episodes.record import Image, Span
from rolltree.errors import InputError
from rolltree.models import families
from rolltree.models.fused import fused_forwards
from rolltree.models.hardware import autocast
from rolltree.models.layers import overriding
from rolltree.models.tree import Row

_CACHE_BYTES = 256 << 20


class Vision:
    """Encodes each distinct image once. A frozen tower's features are kept across steps."""

    def __init__(self, model: Any, codec: ImageCodec, trainable: bool, dtype: torch.dtype) -> None:
        self._model, self.codec, self._trainable = model, codec, trainable
        self._dtype = dtype
        self._base = model.base_model
        self._towers = [part for part in self._base.children() if part is not model.get_decoder()]
        self.axes = 3 if hasattr(self._base, "get_rope_index") else 1
        self.two_way = families.images_attend_both_ways(model.config)
        # Gemma 3's template writes the token that opens an image, and not the one that fills it.
        self._filler = getattr(model.config, "image_token_id", codec.placeholder_id)
        self.encoded = 0
        self.refusal: str | None = None
        """Why this model cannot be shown images. It can still be trained on text."""
        self._features: LRUCache[str, Tensor] = LRUCache(_CACHE_BYTES, lambda x: x.nbytes)
        self._graphs: dict[str, tuple[Tensor, Tensor]] = {}
        self._rows: LRUCache[str, Row] = LRUCache(1024)

    def row(self, span: Span, start: int) -> Row:
        image = span.image
        assert image is not None
        if self.refusal:
            raise InputError(self.refusal)
        if image.digest not in self._rows:
            self._rows[image.digest] = self._image_row(image)
        row = self._rows[image.digest]
        if tuple(row.tokens.tolist()) != span.tokens:
            raise InputError(
                f"{image.source or 'an image'} was recorded with other tokens than this model "
                "gives it. Use the model.image_options that it was recorded with."
            )
        return replace(row, positions=row.positions + start, images={int(row.keys[0]): image})

    def inputs(self, row: Row, tokens: Tensor) -> dict[str, Any]:
        """The decoder's inputs for a row with images, in place of its `tokens`, (1, n)."""
        places = np.flatnonzero(row.features >= 0)
        runs = np.split(places, np.flatnonzero(np.diff(row.keys[places])) + 1)
        features = [self.features(row.images[row.keys[run[0]]])[row.features[run]] for run in runs]
        index = torch.as_tensor(places, device=tokens.device)
        return families.image_inputs(self._model.get_decoder(), tokens, index, torch.cat(features))

    def features(self, image: Image) -> Tensor:
        training = self._trainable and torch.is_grad_enabled()
        if training and image.digest in self._graphs:
            return self._graphs[image.digest][1]
        if not training and image.digest in self._features:
            return self._features[image.digest]
        fused = overriding({} if training else fused_forwards(self._dtype, *self._towers))
        with torch.inference_mode(False), torch.set_grad_enabled(training), fused:
            with autocast(self._model.device, self._dtype):
                output = self._call(self._base.get_image_features, image, return_dict=True)
            features = families.image_features(output).float()
            # Micro-batches sum their gradients in this leaf, and `backward` passes the sum on.
            leaf = features.detach().requires_grad_(training)
        self.encoded += 1
        if training:
            self._graphs[image.digest] = features, leaf
        elif leaf.nbytes <= _CACHE_BYTES:
            self._features[image.digest] = leaf
        return leaf

    def backward(self) -> None:
        for features, leaf in self._graphs.values():
            if leaf.grad is not None:
                features.backward(leaf.grad)

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def weights_changed(self) -> None:
        if self._trainable:
            self._features.clear()
            self._graphs.clear()

    def _image_row(self, image: Image) -> Row:
        row = Row.of_text(self.codec.tokens(image))
        placeholders = row.tokens == self._filler
        positions = row.positions
        if self.axes > 1:
            positions = self._call(self._base.get_rope_index, image)[0][:, 0].cpu().numpy()
        keys = np.full(len(row), -1 - int(image.digest[:15], 16))
        features = np.where(placeholders, placeholders.cumsum() - 1, -1)
        return Row(row.tokens, keys, positions, features, {})

    def _call(self, method: Any, image: Image, **extra: Any) -> Any:
        wanted: Iterable[str] = inspect.signature(method).parameters
        inputs = self.codec.inputs(image)
        given = {name: inputs[name].to(self._model.device) for name in wanted if name in inputs}
        return method(**given, **extra)
