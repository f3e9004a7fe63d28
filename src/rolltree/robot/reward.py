"""A reward model under RL. A policy finds the failures that the model pays for, so each step checks
the episodes least like any that it knows against the environment's verdict, and refits it.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rolltree.datasets.messages import warn_once
from rolltree.datasets.video import Frame
from rolltree.envs.grading.live_episode import live_episode
from rolltree.episodes import Episode
from rolltree.errors import InputError, RunError, describe
from rolltree.preferences.reward_model import RewardModel, storage
from rolltree.preferences.reward_model.fitting import refitted
from rolltree.preferences.reward_model.known import Known
from rolltree.rollout.schedule import derive_seed

NAME = "reward_model"
_CHECKED_SHARE = 1 / 8
# The run stops if this share of so many checked episodes in a row were paid for a failure.
_FOOLED_SHARE, _FOOLED_EPISODES = 0.9, 30
_ADVICE = "Add graded episodes of this policy to the table, and run `rolltree reward train` again."


class CheckedReward:
    def __init__(self, folder: str, seed: int) -> None:
        self._given = self._model = RewardModel.from_pretrained(folder)
        self.frames, self._seed = self._given.frames, seed
        self._warn = warn_once("robot.reward_model")
        self._step, self._earlier = 0, self._model
        """The step that was reviewed last, and the model before it."""
        self._paid: deque[float] = deque(maxlen=_FOOLED_EPISODES)
        """The verdicts of the latest checked episodes that the model had taken for successes."""

    def __call__(self, task: str, frames: Sequence[Frame], success: bool | None = None) -> float:
        """The model as it was given, so that all evaluations compare."""
        seen = self._given.look(task, frames, math.nan if success is None else float(success))
        # With the episode it reaches the other ranks, and so all refit alike.
        live_episode().extras[NAME] = seen
        return _chances(self._given, seen).item()

    def review(self, groups: list[list[Episode]], step: int | None) -> list[list[Episode]]:
        judged = [e for group in groups for e in group if NAME in e.extras and e.reward is not None]
        paid = self._paid_again(judged, step) if step is not None and judged else {}
        return [[_without_frames(paid.get(e.episode_id, e)) for e in group] for group in groups]

    def save(self, checkpoint: Path, step: int) -> None:
        if (model := self._earlier if step < self._step else self._model) is not self._given:
            save_file(model.weights(), checkpoint / storage.WEIGHTS)

    def load(self, checkpoint: Path) -> None:
        self._model, self._step = self._given, 0
        if (file := checkpoint / storage.WEIGHTS).exists():
            try:
                self._model = self._given.with_weights(load_file(file), checkpoint)
            except (OSError, SafetensorError) as error:
                raise InputError(f"{file}: cannot load it: {describe(error)}") from error

    def _paid_again(self, episodes: list[Episode], step: int) -> dict[str, Episode]:
        if step != self._step:
            self._step, self._earlier = step, self._model
        seen = Known.joined(episode.extras[NAME] for episode in episodes)
        is_paid, untold = _chances(self._model, seen) > 0.5, seen.success.isnan()
        if untold.any():
            self._stop_if_unfamiliar(seen.take(untold), is_paid[untold])
        checked = torch.nonzero(~untold)[:, 0].tolist()
        # The first step is checked whole: the model has yet to see how this policy fails.
        if self._model is not self._given:
            checked = _least_known(seen, checked, is_paid, self._model.known)
            self._stop_if_fooled(seen.success[checked][is_paid[checked]].tolist())
        if checked:
            self._model = refitted(self._model, seen.take(checked), derive_seed(self._seed, step))
        wrong = {row for row in checked if is_paid[row] != seen.success[row]}
        # Advantages are scaled, so without rounding 0.99 would beat 0.98 as success beats failure.
        chances = [round(chance, 1) for chance in _chances(self._model, seen).tolist()]
        return {
            episode.episode_id: _with_chance(episode, chances[row], row in checked, row in wrong)
            for row, episode in enumerate(episodes)
        }

    def _stop_if_fooled(self, verdicts: list[float]) -> None:
        self._paid += verdicts
        if (failed := self._paid.count(0)) >= _FOOLED_SHARE * _FOOLED_EPISODES:
            raise RunError(
                f"robot.reward_model: {failed} of the last {len(self._paid)} checked episodes that "
                "it paid had failed, though it was refitted at each step. Its frames may not show "
                f"the difference. {_ADVICE}"
            )

    def _stop_if_unfamiliar(self, seen: Known, is_paid: Tensor) -> None:
        """Without a verdict, all that can be told is whether it pays for what it has never seen."""
        successes = self._model.known.take(self._model.known.success == 1)
        if len(successes.clips) < 2:
            self._warn(
                "the environment does not report success, and the model holds no examples of it, "
                f"so nothing shows if it pays for failures. {_ADVICE}"
            )
            return
        usual = successes.distances(successes).fill_diagonal_(math.inf).amin(1).quantile(0.95)
        unfamiliar = int((is_paid & (seen.distances(successes).amin(1) > usual)).sum())
        if 2 * unfamiliar > len(is_paid):
            raise RunError(
                f"robot.reward_model: it pays {unfamiliar} of {len(is_paid)} episodes that look "
                "like no success that it knows, and the environment does not report success to "
                f"check it by. {_ADVICE}"
            )


@torch.no_grad()
def _chances(model: RewardModel, seen: Known) -> Tensor:
    parts = torch.arange(len(seen.clips)).split(64)
    return torch.cat([model.success_logits(seen.take(rows)) for rows in parts]).sigmoid()


def _least_known(seen: Known, rows: list[int], is_paid: Tensor, known: Known) -> list[int]:
    """Paid and unpaid ones in turn, each the furthest from the known ones and from those before."""
    distance, between = seen.distances(known).amin(1), seen.distances(seen)
    left, chosen, paid = list(rows), list[int](), is_paid.tolist()
    for turn in range(math.ceil(_CHECKED_SHARE * len(rows))):
        far = distance.tolist()
        *_, row = max((paid[row] == (turn % 2 == 0), far[row], row) for row in left)
        chosen.append(left.pop(left.index(row)))
        distance = distance.minimum(between[row])
    return chosen


def _with_chance(episode: Episode, chance: float, checked: bool, wrong: bool) -> Episode:
    steps = tuple({k: v for k, v in parts.items() if k != NAME} for parts in episode.step_rewards)
    counts = {name: 1 for name, is_so in (("checked", checked), ("misjudged", wrong)) if is_so}
    unpaid = replace(episode, step_rewards=steps, counts={**episode.counts, **counts})
    return unpaid.paid({NAME: chance})


def _without_frames(episode: Episode) -> Episode:
    return replace(episode, extras={k: v for k, v in episode.extras.items() if k != NAME})
