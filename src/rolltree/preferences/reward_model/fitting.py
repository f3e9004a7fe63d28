"""Fitting a reward model's head to graded trajectories."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from rolltree._util.files import anchored
from rolltree.datasets.splits import choose_held_out, seeded
from rolltree.errors import InputError, RunError
from rolltree.preferences import QualityPreferenceSampler
from rolltree.preferences.footage import Footage, progress_targets
from rolltree.preferences.grades import Grades
from rolltree.preferences.reward_model import RewardModel, RewardReport, storage
from rolltree.preferences.reward_model.encoders import CACHE_GB, FeatureCache
from rolltree.preferences.reward_model.evaluation import score_footage
from rolltree.preferences.reward_model.head import COMPONENTS, Head, Outputs
from rolltree.preferences.reward_model.known import Known
from rolltree.progress import Track, untracked

MAX_FEATURE_BYTES = 2**33
MAX_STEPS = 100_000
_BATCH_PAIRS = 8
_BATCH_SINGLES = 8
_CALIBRATION_FRAMES = 256
_WARMUP_STEPS = 30
_REFIT_STEPS, _REFIT_RATE = 40, 2e-3
# Of the new trajectories, and of all that the model knows.
_REFIT_BATCH = (6, 18)

log = logging.getLogger(__name__)


class Targets(NamedTuple):
    """A row for each trajectory. NaN stands for what the table does not say."""

    task: Tensor
    rank: Tensor
    beaten: Tensor
    """It is better than the trajectories of its task whose `rank` is below this."""
    success: Tensor
    progress: Tensor

    def take(self, rows: Tensor) -> "Targets":
        return Targets(*(column[rows] for column in self))


def graded_loss(outputs: Outputs, targets: Targets) -> Tensor:
    """Bradley-Terry over every pair in the batch, and cross-entropy of success and progress."""
    better = (targets.task[:, None] == targets.task) & (targets.beaten[:, None] > targets.rank)
    return (
        _preference(outputs.score, outputs.score, better)
        + _cross_entropy(outputs.success, targets.success)
        + _cross_entropy(outputs.progress, targets.progress)
    )


def mismatch_loss(own: Outputs, other: Outputs, other_task: Tensor, targets: Targets) -> Tensor:
    """Under another task's text, a trajectory achieves nothing, and loses to any that does.

    Without this, the scene alone tells a model the task, and it learns to ignore the text.
    """
    better = (targets.task[:, None] == other_task) & (targets.progress[:, -1:] > 0)
    return (
        _preference(own.score, other.score, better)
        + softplus(other.success).mean()
        + softplus(other.progress).mean()
    )


def _preference(chosen: Tensor, rejected: Tensor, better: Tensor) -> Tensor:
    return _mean(softplus(rejected - chosen[:, None])[better])


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    known = ~torch.isnan(targets)
    return _mean(binary_cross_entropy_with_logits(logits[known], targets[known], reduction="none"))


def _mean(losses: Tensor) -> Tensor:
    return losses.sum() / max(len(losses), 1)


@dataclass(frozen=True)
class RewardFit:
    model: RewardModel
    trajectories: int
    skipped: dict[str, int]
    frames_encoded: int
    """Those that were not in the cache."""
    held_out: RewardReport | None


def train_reward_model(
    dataset: Any,
    *,
    encoder: str = "facebook/dinov2-small",
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2",
    image_size: int = 224,
    layers: int = 3,
    frames: int = 6,
    steps: int = 1000,
    learning_rate: float = 3e-3,
    mismatch: bool = True,
    held_out: float | int = 0.1,
    seed: int = 0,
    cache: str | os.PathLike[str] | None = None,
    cache_gb: float = CACHE_GB,
    track: Track = untracked,
    **grading: Any,
) -> RewardFit:
    """Train on a table of tasks, frames and grades. `grading` is as for `evaluate_judge`.

    Args:
        layers: How many of the encoder's layers run.
        mismatch: Also teach that a trajectory fails under the text of any other task.
        held_out: A share or number of trajectories that are only scored, after training.
    """
    if not (1 <= steps <= MAX_STEPS and 0 < learning_rate <= 1):
        raise InputError(f"Take 1 to {MAX_STEPS:,} steps, at a learning rate above 0 and up to 1.")
    footage = Footage(dataset, **grading)
    held = choose_held_out(len(footage), held_out, seed, "trajectories")
    training = footage.only(~held, "held out")
    pairs = _draw_pairs(training.grades, steps * _BATCH_PAIRS, seed)
    if not ((training.success == 1).any() and (training.success == 0).any()):
        raise InputError(
            f"{footage.grades.source.name}: training needs trajectories that succeed and ones "
            "that fail. Success is the best label, a full partial_success, or a column named "
            "success that is true."
        )
    settings = storage.checked(
        encoder=anchored(encoder),
        text_encoder=anchored(text_encoder),
        image_size=image_size,
        layers=layers,
        frames=frames,
        tasks=sorted(set(training.tasks)),
    )
    if len(settings.tasks) == 1:
        log.warning("There is only one task, so the model cannot learn what its text means.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed % 2**64)
        model = RewardModel(settings)
        features = FeatureCache(model.encoder, cache, cache_gb)
        texts = torch.stack([model.text_encoder(task) for task in settings.tasks])
        inputs, targets = _encode(training, model, features, texts, track)

        def loss() -> Tensor:
            rows = _draw_batch(pairs, len(inputs))
            return _loss(model.head, inputs[rows], texts, targets.take(rows), mismatch)

        _descend(model.head, loss, steps, learning_rate, track)
        told = torch.nonzero(~targets.success.isnan())[:, 0]
        rows = told[torch.randperm(len(told))[: model.known.room // 4]]
        model.known = Known(inputs[rows], texts[targets.task[rows]], targets.success[rows])
    testing, report = footage.only(held, "in the training split"), None
    if testing.grades.has_pairs():
        report = score_footage(testing, model, features, track)
    elif held.any():
        log.warning("No two held-out trajectories make a pair, so they are not scored.")
    return RewardFit(model, len(training), footage.grades.skipped, features.encoded, report)


def refitted(model: RewardModel, new: Known, seed: int) -> RewardModel:
    """A copy that has also learnt which of these succeed. It goes over what it knew as well."""
    model, random = model.with_own_head(), torch.Generator().manual_seed(seed)
    model.known = model.known.followed_by(new)

    def loss() -> Tensor:
        batches = (
            side.take(torch.randint(len(side.clips), (size,), generator=random))
            for side, size in zip((new, model.known), _REFIT_BATCH, strict=True)
        )
        batch = Known.joined(batches)
        return _cross_entropy(model.success_logits(batch), batch.success)

    _descend(model.head, loss, min(_REFIT_STEPS + 3 * len(new.clips), 1000), _REFIT_RATE)
    return model


def _draw_pairs(grades: Grades, count: int, seed: int) -> Tensor:
    """Pairs x 2 of indices into `grades`, equally many of each task as far as it has them."""
    if not grades.has_pairs():
        raise grades.no_pairs()
    columns = zip(grades.task.tolist(), grades.quality.tolist(), strict=True)
    rows = [{"task": task, "reward": quality} for task, quality in columns]
    pairs = QualityPreferenceSampler(
        rows, None, count, seed, margin=grades.margin, balance_tasks=True
    )
    return torch.tensor([[pair["chosen_traj_idx"], pair["rejected_traj_idx"]] for pair in pairs])


def _encode(
    footage: Footage, model: RewardModel, cache: FeatureCache, texts: Tensor, track: Track
) -> tuple[Tensor, Targets]:
    shape = (len(footage), model.frames, model.encoder.grid, model.encoder.grid, COMPONENTS)
    if (size := 2 * math.prod(shape)) > MAX_FEATURE_BYTES:
        raise InputError(
            f"The features would take {size / 2**30:,.1f} GiB of memory, and may take 8. "
            "Use fewer trajectories, or lower --frames or --image-size."
        )
    sample = seeded(0).permutation(len(footage))[: _CALIBRATION_FRAMES // model.frames].tolist()
    clips = (footage.clip(index, model.frames) for index in track(sample, "calibrating"))
    model.head.calibrate(torch.cat([cache.features(clip.frames) for clip in clips]), texts)
    inputs, progress = torch.empty(shape, dtype=torch.float16), np.empty(shape[:2], np.float32)
    for index in track(range(len(footage)), "encoding"):
        clip = footage.clip(index, model.frames)
        inputs[index] = model.head.compress(cache.features(clip.frames))
        progress[index] = progress_targets(clip, float(footage.outcome[index]))
    rank, beaten = footage.grades.bounds(footage.grades.margin)
    task = np.unique(footage.grades.task, return_inverse=True)[1]
    columns = task, rank, beaten[rank], footage.success.astype(np.float32), progress
    return inputs, Targets(*map(torch.from_numpy, columns))


def _draw_batch(pairs: Tensor, trajectories: int) -> Tensor:
    # Trajectories that are in no pair still teach progress and success.
    singles = torch.randint(trajectories, (_BATCH_SINGLES,))
    return torch.cat([pairs[torch.randint(len(pairs), (_BATCH_PAIRS,))].flatten(), singles])


def _loss(head: Head, inputs: Tensor, texts: Tensor, targets: Targets, mismatch: bool) -> Tensor:
    embedded = head.embed(inputs)
    own = head(embedded, texts[targets.task])
    loss = graded_loss(own, targets)
    if not mismatch or len(texts) == 1:
        return loss
    other = (targets.task + torch.randint(1, len(texts), targets.task.shape)) % len(texts)
    return loss + mismatch_loss(own, head(embedded, texts[other]), other, targets) / 2


def _descend(
    head: Head, next_loss: Callable[[], Tensor], steps: int, rate: float, track: Track = untracked
) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), rate, weight_decay=0.1)
    [group] = optimizer.param_groups
    for step in track(range(steps), "training"):
        if not (loss := next_loss()).isfinite():
            raise RunError(f"The loss became {loss.item()}. Lower --learning-rate.")
        group["lr"] = rate * min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        optimizer.step()
