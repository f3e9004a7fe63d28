"""The reward model: two frozen encoders and a small head."""

import copy
import functools
import logging
import os
import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from rolltree.datasets.frames import sample_frames
from rolltree.datasets.table import quoted
from rolltree.datasets.video import Frame
from rolltree.errors import InputError, describe
from rolltree.preferences.reward_model import storage
from rolltree.preferences.reward_model.encoders import FrameEncoder, TextEncoder
from rolltree.preferences.reward_model.head import COMPONENTS, Head
from rolltree.preferences.reward_model.known import Known

_WARNINGS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    progress: tuple[float, ...]
    """From 0 to 1, for each sampled frame."""
    success: float
    """The probability that the trajectory did the task."""
    score: float
    """Higher is better. The sigmoid of a difference within a task is the chance of being better."""


class RewardModel:
    """Made by `train_reward_model` or `from_pretrained`. Threads may share one."""

    def __init__(self, settings: storage.Settings, folder: Path | None = None) -> None:
        def place(name: str) -> str:
            return str(folder / name) if folder and os.path.isdir(folder / name) else name

        self.settings = settings
        self.frames = settings.frames
        """How many frames of a trajectory it looks at."""
        self.tasks = settings.tasks
        """The texts that it was trained on."""
        self.encoder = FrameEncoder(place(settings.encoder), settings.image_size, settings.layers)
        self.text_encoder = TextEncoder(place(settings.text_encoder))
        self.head = Head(self.encoder.grid, len(self.encoder.probe), len(self.text_encoder.probe))
        clip = (self.frames, self.encoder.grid, self.encoder.grid, COMPONENTS)
        texts = torch.empty(0, len(self.text_encoder.probe))
        self.known = Known(torch.empty(0, *clip, dtype=torch.float16), texts, torch.empty(0))
        self._embed = functools.lru_cache(4096)(self.text_encoder)
        self._trained_on, self._warned = frozenset(self.tasks), set[str]()
        # transformers makes no promise about threads, and one pass already uses every core.
        self._lock = threading.RLock()

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> Self:
        """Load what `save_pretrained` wrote. The encoders come from where they did in training."""
        folder = Path(folder).expanduser()
        settings, tensors = storage.load(folder)
        # The head's discarded first weights must not shift the random numbers of a run.
        with torch.random.fork_rng(devices=[]):
            model = cls(settings, folder)
        return model.with_weights(tensors, folder)

    def with_weights(self, tensors: dict[str, Tensor], folder: Path) -> Self:
        """A copy with the `weights` that were saved in `folder`. It shares the encoders."""
        model, settings = self.with_own_head(), self.settings
        for role, probe in model._probes().items():
            saved = tensors.pop(role, torch.empty(0))
            if saved.shape != probe.shape or (saved - probe).norm() > 0.02 * saved.norm():
                raise InputError(
                    f"{folder}: {getattr(settings, role)} does not give the features that this "
                    f"model was trained on. Name the original {role} in {storage.SETTINGS}."
                )
        try:
            # Format 1 holds no trajectories.
            none = self.known.take([])
            known = (tensors.pop(f"known.{name}", rows) for name, rows in none._asdict().items())
            model.known = none.followed_by(Known(*known))
            model.head.load_state_dict(tensors)
        except (RuntimeError, IndexError) as error:
            raise InputError(f"{folder}: its weights do not fit: {describe(error):.300}") from error
        return model

    def with_own_head(self) -> Self:
        model = copy.copy(self)
        model.head = copy.deepcopy(self.head)
        return model

    def weights(self) -> dict[str, Tensor]:
        known = {f"known.{name}": rows for name, rows in self.known._asdict().items()}
        tensors = self.head.state_dict() | self._probes() | known
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        storage.save(Path(folder), self.settings, self.weights())

    def predict(self, task: str, frames: Sequence[Frame]) -> Prediction:
        """Judge a trajectory of any length, by evenly spaced frames that end with its last."""
        clip = sample_frames(frames, self.frames)
        with self._lock:
            return self.judge(task, self.encoder(clip.frames))

    @torch.no_grad()
    def judge(self, task: str, features: Tensor) -> Prediction:
        """As `predict`, from the encoder's features of the sampled frames."""
        embedded = self.head.embed(self.head.compress(features)[None])
        progress, success, score = self.head(embedded, self._text(task)[None])
        return Prediction(
            tuple(progress[0].sigmoid().tolist()), success.sigmoid().item(), score.item()
        )

    def look(self, task: str, frames: Sequence[Frame], success: float) -> Known:
        """One trajectory, as the head reads it."""
        clip = sample_frames(frames, self.frames)
        with self._lock:
            compressed = self.head.compress(self.encoder(clip.frames))
        return Known(compressed[None], self._text(task)[None], torch.tensor([success]))

    def success_logits(self, trajectories: Known) -> Tensor:
        return self.head(self.head.embed(trajectories.clips), trajectories.texts).success

    def _text(self, task: str) -> Tensor:
        if not (isinstance(task, str) and task.strip()):
            raise InputError(f"A reward model needs the task's text, not {task!r:.60}.")
        task = " ".join(unicodedata.normalize("NFC", task).split())
        with self._lock:
            is_new = not (task in self._trained_on or task in self._warned)
            if is_new and len(self._warned) < _WARNINGS:
                self._warned.add(task)
                log.warning(
                    "The reward model was not trained on the task %s, and may misjudge it. "
                    "It knows %s.",
                    *(quoted([task]), quoted(self.tasks, 5)),
                )
            return self._embed(task)

    def _probes(self) -> dict[str, Tensor]:
        return {"encoder": self.encoder.probe, "text_encoder": self.text_encoder.probe}
