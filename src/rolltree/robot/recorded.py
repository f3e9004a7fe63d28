"""A LeRobot folder as an environment: one step, rewarded for nearness to the recorded chunk."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from rolltree.actions import ActionDecodeError
from rolltree.actions.calibration import rms
from rolltree.actions.chunks import Floats, padded_chunk
from rolltree.datasets.robot.cameras import Cameras, camera_kinds
from rolltree.datasets.robot.lerobot import Timeline, is_lerobot, read_with_timelines
from rolltree.datasets.robot.recording import Trajectory
from rolltree.datasets.robot.sources import checked
from rolltree.datasets.table import quoted
from rolltree.envs import FIRST_HELD_OUT_SEED, Action, Observation, Task
from rolltree.envs.grading.live_episode import live_episode
from rolltree.errors import InputError
from rolltree.robot.codec import STATE
from rolltree.robot.demonstrations import Demonstrations, Moment
from rolltree.robot.environment import Observed, RobotEnvironment

log = logging.getLogger(__name__)

_HOLD_OUT_EVERY = 5


@dataclass(frozen=True)
class _Recorded:
    """An episode's actions, with what was observed at each of its frames."""

    trajectory: Trajectory
    timeline: Timeline
    states: Floats | None
    cameras: Cameras | None

    def count_chunks(self, horizon: int) -> int:
        """In an episode that is shorter than a chunk, every frame starts a padded one."""
        frames = len(self.trajectory.actions)
        return frames if frames < horizon else frames - horizon + 1

    def moment(self, at: int, horizon: int) -> Moment:
        return Moment(
            task=self.trajectory.task_at(at) or "",
            state=None if self.states is None else self.states[at],
            frame=self.cameras.at(self.timeline, at) if self.cameras else None,
            chunk=padded_chunk(self.trajectory.actions, at, horizon),
            padded=len(self.trajectory.actions) < horizon,
        )


class RecordedRobot(RobotEnvironment):
    """The reward `action_error` is minus the root mean square error, in the robot's units."""

    def __init__(
        self,
        folder: str,
        action: str = "action",
        state: str = STATE,
        observe: Observed = "state",
        cameras: list[str] | str | None = None,
    ) -> None:
        if cameras and observe == "state":
            raise InputError("env.cameras: to use cameras, also set env.observe=both or camera.")
        names = tuple(map(str.strip, cameras.split(","))) if isinstance(cameras, str) else cameras
        self._folder, self._state, self._observe = folder, state, observe
        self._splits = _read(folder, action, state, observe, tuple(names or ()))

    async def reset(self, seed: int, task: Task | None = None) -> Observation:
        self._check_observes(self._observe)
        horizon, draw = self.codec.chunks.time_horizon or 1, random.Random(seed)
        episodes = self._splits[seed >= FIRST_HELD_OUT_SEED]
        if (ours := len(self.codec.low)) != (theirs := len(episodes[0].trajectory.joints)):
            raise InputError(f"{self._folder}: it has {theirs} joints, and the model {ours}.")
        [episode] = draw.choices(episodes, [episode.count_chunks(horizon) for episode in episodes])
        moment = episode.moment(draw.randrange(episode.count_chunks(horizon)), horizon)
        self.system_prompt, self._chunk = moment.task, moment.chunk
        return Observation(self.codec.show(moment.state, moment.frame))

    async def step(self, action: Action) -> Observation:
        try:
            error = rms(self.codec.read(str(action)) - self._chunk)
        except ActionDecodeError as invalid:
            info = {"invalid_action": str(invalid)}
            return Observation("", await self.abandon(), terminated=True, info=info)
        return Observation("", self._reward(error), terminated=True)

    async def abandon(self) -> dict[str, float]:
        """A reply without a valid chunk gets the error of the worst chunk within the bounds."""
        furthest = np.maximum(self._chunk - self.codec.low, self.codec.high - self._chunk)
        return self._reward(rms(furthest))

    def _reward(self, error: float) -> dict[str, float]:
        if len(self.codec.tasks) > 1:
            live_episode().metrics[f"action_error/{self.system_prompt}"] = [-error]
        return {"action_error": -error}

    async def expert(self) -> Action:
        return self.codec.write(self._chunk)

    def demonstrate(
        self, count: int, horizon: int, noise: float, seed: int, done: Callable[[], None]
    ) -> Demonstrations:
        """All the episodes that are not held out. The bounds are the extremes of their actions."""
        episodes = self._splits[0]
        moments = [e.moment(at, horizon) for e in episodes for at in range(e.count_chunks(horizon))]
        actions = np.concatenate([episode.trajectory.actions for episode in episodes])
        return Demonstrations(
            moments=moments,
            low=actions.min(0),
            high=actions.max(0),
            joints=episodes[0].trajectory.joints,
            state_name=self._state,
        )


@lru_cache(maxsize=256)  # Every episode asks, and each part of a mixture may have its own folder.
def _read(
    name: str, action: str, state: str, observe: Observed, wanted: tuple[str, ...]
) -> tuple[list[_Recorded], list[_Recorded]]:
    """The episodes to train on, and those that are held out."""
    if not is_lerobot(folder := Path(name).expanduser()):
        raise InputError(f"{name}: not a LeRobot folder: it has no meta/info.json.")
    actions, timelines = read_with_timelines(folder, [action])
    for note in actions.notes:
        log.warning(note)
    if len(timelines) < 2:
        raise InputError(f"{name}: it needs two episodes or more, so that one can be held out.")
    states: list[Floats | None] = [None] * len(timelines)
    if observe != "camera":
        states = [checked(e, e).actions for e in read_with_timelines(folder, [state])[0].episodes]
    cameras = Cameras(folder, timelines, wanted) if observe != "state" else None
    if not cameras and (unused := camera_kinds(folder)):
        log.info(f"The model does not see {quoted(unused)}. To use cameras, set env.observe=both.")
    episodes = [
        _Recorded(checked(trajectory, trajectory), timeline, values, cameras)
        for trajectory, timeline, values in zip(actions.episodes, timelines, states, strict=True)
    ]
    held_out = set(range(len(episodes) - 1, 0, -_HOLD_OUT_EVERY))
    kept = [episode for index, episode in enumerate(episodes) if index not in held_out]
    return kept, [episodes[index] for index in sorted(held_out)]
