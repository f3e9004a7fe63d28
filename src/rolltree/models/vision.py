"""A vision tower's features and positions for each image."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rolltree.chat.images import ImageCodec
from rolltree.episodes.image import Image
from rolltree.episodes.record import Span
from rolltree.errors import InputError
from rolltree.models.fused import fused_forwards
from rolltree.models.overrides import overriding
from rolltree.models.tree import Row

_KEPT_BYTES = 256 << 20


class Vision:
    """Encodes each distinct image once. A frozen tower's features are kept across steps."""

    def __init__(self, model: Any, codec: ImageCodec, trainable: bool) -> None:
        self._model, self.codec, self._trainable = model, codec, trainable
        self._base = model.base_model
        self._towers = [part for part in self._base.children() if part is not model.get_decoder()]
        self.axes = 3 if hasattr(self._base, "get_rope_index") else 1
        self.encoded = 0
        self.refusal: str | None = None
        """Why this model cannot be shown images. It can still be trained on text."""
        self._features: OrderedDict[str, Tensor] = OrderedDict()
        self._graphs: dict[str, Tensor] = {}
        self._rows: OrderedDict[str, Row] = OrderedDict()

    def row(self, span: Span, start: int) -> Row:
        image = span.image
        assert image is not None
        if self.refusal:
            raise InputError(self.refusal)
        if image.digest not in self._rows:
            self._rows[image.digest] = self._lay_out(image)
            if len(self._rows) > 1024:
                self._rows.popitem(last=False)
        row = self._rows[image.digest]
        if tuple(row.tokens.tolist()) != span.tokens:
            raise InputError(
                f"{image.source or 'an image'} was recorded with other tokens than this model "
                "gives it. Use the model.image_options that it was recorded with."
            )
        return replace(row, positions=row.positions + start, images={int(row.keys[0]): image})

    def embed(self, row: Row, embeddings: Tensor) -> Tensor:
        """Put image features in place of the placeholders' `embeddings`, (tokens, width)."""
        for key in np.unique(row.keys[row.features >= 0]).tolist():
            places = np.flatnonzero((row.keys == key) & (row.features >= 0))
            features = self.features(row.images[key])[row.features[places]]
            index = torch.as_tensor(places, device=embeddings.device)
            embeddings = embeddings.index_copy(0, index, features.to(embeddings.dtype))
        return embeddings

    def features(self, image: Image) -> Tensor:
        learning = self._trainable and torch.is_grad_enabled()
        if image.digest not in (self._graphs if learning else self._features):
            fused = overriding({} if learning else fused_forwards(*self._towers))
            with torch.inference_mode(False), torch.set_grad_enabled(learning), fused:
                output = self._call(self._base.get_image_features, image, return_dict=True)
                features = torch.cat([f.reshape(-1, f.shape[-1]) for f in output.pooler_output])
            self.encoded += 1
            # Micro-batches sum their gradients in this leaf, and `backward` passes the sum on.
            self._features[image.digest] = features.detach().requires_grad_(learning)
            if learning:
                self._graphs[image.digest] = features
        self._features.move_to_end(image.digest)
        return self._features[image.digest]

    def backward(self) -> None:
        for digest, features in self._graphs.items():
            if (gradient := self._features[digest].grad) is not None:
                features.backward(gradient)
        self._graphs.clear()

    def forget(self, *, weights_changed: bool) -> None:
        """Drop features that are out of date, and the oldest of too many."""
        if weights_changed and self._trainable:
            self._features.clear()
        size = sum(features.nbytes for features in self._features.values())
        while size > _KEPT_BYTES:
            size -= self._features.popitem(last=False)[1].nbytes

    def _lay_out(self, image: Image) -> Row:
        row = Row.of_text(self.codec.tokens(image))
        placeholders = row.tokens == self.codec.placeholder_id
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
