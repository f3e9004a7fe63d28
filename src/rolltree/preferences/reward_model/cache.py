"""The features of frames on disk, so that each distinct frame is encoded once."""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rolltree.datasets.video import Frame
from rolltree.files import atomic
from rolltree.preferences.reward_model.encoders import FrameEncoder

log = logging.getLogger(__name__)


class FeatureCache:
    """A file for each frame, named by the hash of its pixels, in a folder for each encoder."""

    def __init__(self, encoder: FrameEncoder, folder: str | os.PathLike[str] | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rolltree", "features")
        self.folder = Path(folder or home).expanduser() / encoder.fingerprint
        self.encoded = 0
        self._encoder = encoder

    def features(self, frames: Sequence[Frame]) -> Tensor:
        paths = [self._path(frame) for frame in frames]
        found = {path: kept for path in set(paths) if (kept := _read(path)) is not None}
        if new := {p: frame for p, frame in zip(paths, frames, strict=True) if p not in found}:
            for path, features in zip(new, self._encoder(list(new.values())), strict=True):
                with atomic(path) as scratch:
                    scratch.write_bytes(safetensors.torch.save({"features": features.contiguous()}))
                found[path] = features
            self.encoded += len(new)
        return torch.stack([found[path] for path in paths])

    def _path(self, frame: Frame) -> Path:
        name = hashlib.sha256(str(frame.shape).encode() + frame.tobytes()).hexdigest()[:32]
        return self.folder / name[:2] / f"{name}.safetensors"


def _read(path: Path) -> Tensor | None:
    if not os.path.exists(path):
        return None
    try:
        return safetensors.torch.load(path.read_bytes())["features"]
    except (OSError, KeyError, safetensors.SafetensorError):
        log.warning("%s is damaged, so its frame is encoded again.", path)
        return None
