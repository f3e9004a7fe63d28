"""Any Gymnasium environment with continuous actions, played a chunk at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rolltree._util.usercode import name_of
from rolltree.actions import ActionDecodeError
from rolltree.actions.chunks import Floats, padded_chunk
from rolltree.datasets.video import write_video
from rolltree.envs import FIRST_HELD_OUT_SEED, Action, Observation, Task
from rolltree.episodes.record import Episode, text_of
from rolltree.errors import InputError
from rolltree.robot import simulators
from rolltree.robot.codec import as_image
from rolltree.robot.demonstrations import Demonstrations, Moment
from rolltree.robot.environment import Observed, RobotEnvironment

Count = Annotated[int, Field(ge=1, le=100_000)]

_EPISODES_FOR_BINS, _WANDER_STEPS = 30, 15


class Robot(RobotEnvironment):
    """`task` is a Meta-World task, a Gymnasium id, or `file.py:function`, which makes one."""

    def __init__(
        self,
        task: str | Callable[..., Any] = "reach-v3",
        instruction: str | None = None,
        expert: str | Callable[[Any], Any] | None = None,
        observe: Observed = "state",
        image_size: Annotated[int, Field(ge=16, le=2048)] = 224,
        execute: Count | None = None,
        max_steps: Count = 200,
        stop_at_success: bool | None = None,
        success_bonus: float = 1.0,
        reward_scale: float | None = None,
    ) -> None:
        self._metaworld = simulators.is_metaworld(task)
        named = name_of(task)
        named = named.removesuffix("-v3").replace("-", " ") if self._metaworld else named
        self.system_prompt = instruction or named.rpartition(":")[2]
        self._task, self._script, self._observe = task, expert, observe
        self._image_size, self._execute, self._max_steps = image_size, execute, max_steps
        self._stop_at_success, self._success_bonus = stop_at_success, success_bonus
        # Meta-World pays at every step, so that an episode that ends at success would earn less.
        self._reward_scale = float(not self._metaworld) if reward_scale is None else reward_scale
        self._simulator: Any = None

    async def reset(self, seed: int, task: Task | None = None) -> Observation:
        self._check_observes(self._observe)
        self._start(seed, filming=self.codec.camera or self.judge is not None)
        if (wanted := self._simulator.action_space.shape[0]) != len(self.codec.low):
            raise InputError(
                f"env.task: {self._task} takes {wanted} action values, "
                f"and this model gives {len(self.codec.low)}."
            )
        return Observation(self._content())

    async def step(self, action: Action) -> Observation:
        try:
            chunk = self.codec.read(str(action))
        except ActionDecodeError as error:
            refusal = {"invalid_action": str(error)}
            return Observation("", await self.abandon(), True, success=False, info=refusal)
        succeeded = self._succeeded
        parts = {"task": self._reward_scale * sum(self._play(chunk[: self._execute]))}
        if self._succeeded and not succeeded:
            parts["success"] = self._success_bonus
        content = self._content()
        if self._over and self.judge:
            parts["reward_model"] = self.judge(self.system_prompt, self._frames, self._verdict)
        parts = {name: value for name, value in parts.items() if value}
        truncated = self._over and not self._terminated
        # Continuous states never recur, so `train.advantage=turn` compares chunks by their time.
        info = {"state_key": len(self._taken)}
        return Observation(content, parts, self._terminated, truncated, self._succeeded, info=info)

    async def abandon(self) -> dict[str, float]:
        """Stopping pays the penalties of staying idle to the end, and earns nothing."""
        if not self._reward_scale:
            return {}
        idle = np.zeros((self._max_steps, len(self.codec.low)))
        return {"task": sum(min(0, self._reward_scale * reward) for reward in self._play(idle))}

    async def expert(self) -> Action:
        """The script's next chunk, found in a second simulator that repeats this episode."""
        script = simulators.expert_for(self._task, self._script)
        if self._metaworld:  # Its episodes are snapshots, so a copy goes its own way.
            replica, seen = copy.copy(self._simulator), self._raw_state
        else:
            replica = simulators.borrow(self._task, None)
            seen, _ = replica.reset(seed=self._seed)
            for action in self._taken:
                seen, *_ = replica.step(action)
        chunk, over = [], False
        for _ in range(self.codec.chunks.time_horizon or 1):
            chunk.append(_clipped(replica, script(seen)))
            if not over:
                seen, _, terminated, truncated, _ = replica.step(chunk[-1])
                over = terminated or truncated
        if not self._metaworld:
            simulators.give_back(replica, self._task, None)
        return self.codec.write(np.array(chunk))

    async def close(self) -> None:
        self._release()

    def demonstrate(
        self, count: int, horizon: int, noise: float, seed: int, done: Callable[[], None]
    ) -> Demonstrations:
        """Episodes of the script. `noise` is how often it is pushed off its path."""
        script, moments = simulators.expert_for(self._task, self._script), list[Moment]()
        for number in range(count):
            random = np.random.default_rng([seed, number])
            self._start(int(random.integers(FIRST_HELD_OUT_SEED)), self._observe != "state")
            moments += self._moments(script, horizon, noise, random)
            done()
        space = self._simulator.action_space
        # A few demonstrations show few goals, and RL needs a model that can tell the others apart.
        numbers = range(count, _EPISODES_FOR_BINS) if self._observe != "camera" else ()
        others = [state for number in numbers for state in self._wander(seed, number)]
        self._release()
        columns = simulators.METAWORLD_COLUMNS if self._metaworld else None
        return Demonstrations(moments, space.low, space.high, columns, other_states=others)

    def film(self, episode: Episode, path: Path) -> None:
        """Play an episode's actions again from its seed, with the camera on."""
        write_video(path, *self._replay(episode))

    def _replay(self, episode: Episode) -> tuple[list[Any], float]:
        replies = [text_of(m["content"]) for m in episode.messages if m["role"] == "assistant"]
        self._start(episode.seed, filming=True)
        frames = [self._simulator.render()]
        # An invalid chunk ended the episode, and so ends the film.
        with suppress(ActionDecodeError):
            for reply in replies:
                chunk = self.codec.read(reply)[: self._execute]
                frames += [self._simulator.render() for _ in self._play(chunk)]
        rate = self._simulator.metadata.get("render_fps") or 30
        self._release()
        return frames, rate

    def _moments(
        self, script: Callable[[Any], Any], horizon: int, noise: float, random: np.random.Generator
    ) -> Iterator[Moment]:
        space, left = self._simulator.action_space, horizon
        path: list[tuple[Floats | None, Any, Floats]] = []
        longest = path
        # The script goes on past success, so that the last moments before it have whole chunks.
        while not self._stopped and (left := left - self._terminated):
            if not self._succeeded and random.random() < noise:
                push = random.uniform(space.low, space.high)
                for _ in self._play(np.tile(push, (int(random.integers(1, 5)), 1))):
                    path = []
                continue
            state = self._state() if self._observe != "camera" else None
            # Rendering is slow, so render only once every `horizon` steps.
            shown = self._observe != "state" and len(path) % horizon == 0
            frame = self._cameras() if shown else None
            path.append((state, frame, _clipped(self._simulator, script(self._raw_state))))
            self._move(path[-1][2])
            longest = max(longest, path, key=len)
            if len(path) >= horizon and (path[-horizon][1] or self._observe == "state"):
                chunk = np.array([action for *_, action in path[-horizon:]])
                yield Moment(self.system_prompt, *path[-horizon][:2], chunk)
        if len(longest) < horizon:  # The episode ended before it gave one whole chunk.
            actions = np.array([action for *_, action in longest])
            for at, (state, frame, _) in enumerate(longest):
                if frame or self._observe == "state":
                    chunk = padded_chunk(actions, at, horizon)
                    yield Moment(self.system_prompt, state, frame, chunk, padded=True)

    def _wander(self, seed: int, number: int) -> list[Floats]:
        """An episode's first state, and where one random action leads when it is held."""
        random = np.random.default_rng([seed, number])
        self._start(int(random.integers(FIRST_HELD_OUT_SEED)), filming=False)
        space, first = self._simulator.action_space, self._state()
        sum(self._play(np.tile(random.uniform(space.low, space.high), (_WANDER_STEPS, 1))))
        return [first, self._state()]

    def _start(self, seed: int, filming: bool) -> None:
        self._release()
        self._size = self._image_size if filming else None
        self._simulator = simulators.borrow(self._task, self._size)
        self._raw_state, _ = self._simulator.reset(seed=seed)
        self._seed, self._succeeded, self._terminated, self._stopped = seed, False, False, False
        self._taken: list[Floats] = []
        self._frames: list[Any] = []

    def _release(self) -> None:
        if self._simulator is not None:
            simulators.give_back(self._simulator, self._task, self._size)
            self._simulator = None

    @property
    def _over(self) -> bool:
        return self._terminated or self._stopped

    def _play(self, actions: Floats) -> Iterator[float]:
        for action in actions:
            if not self._over:
                yield self._move(_clipped(self._simulator, action))

    def _move(self, action: Floats) -> float:
        self._raw_state, reward, terminated, truncated, info = self._simulator.step(action)
        self._taken.append(action)
        told = [bool(info[key]) for key in ("success", "is_success") if key in info]
        self._verdict = any(told) if told else None
        self._succeeded |= any(told)
        # A reward model that was trained on one length would take an early stop for a failure.
        stop = not self.judge if self._stop_at_success is None else self._stop_at_success
        self._terminated = bool(terminated or (self._succeeded and stop))
        self._stopped = bool(terminated or truncated or len(self._taken) >= self._max_steps)
        return float(reward)

    def _state(self) -> Floats:
        from gymnasium.spaces import flatten

        space, seen = self._simulator.observation_space, self._raw_state
        if self._has_pixels:
            if "agent_pos" not in seen:
                raise InputError("env.task: it observes no agent_pos. Set env.observe=camera.")
            space, seen = space["agent_pos"], seen["agent_pos"]
        return np.array(flatten(space, seen), dtype=np.float64)

    @property
    def _has_pixels(self) -> bool:
        """LeRobot's environments observe a dict, with the cameras as "pixels"."""
        return isinstance(self._raw_state, Mapping) and "pixels" in self._raw_state

    def _cameras(self) -> Any:
        pixels = self._raw_state["pixels"] if self._has_pixels else self._simulator.render()
        if not isinstance(pixels, Mapping):
            return as_image(pixels, "the frame")
        return {f"observation.images.{name}": as_image(pixels[name], name) for name in pixels}

    def _content(self) -> Any:
        if self.judge and (self._over or not self.judges_last_frame):
            self._frames.append(self._simulator.render())
        state = self._state() if self.codec.states else None
        return self.codec.show(state, self._cameras() if self.codec.camera else None)


def _clipped(simulator: Any, action: Any) -> Floats:
    space = simulator.action_space
    return np.clip(np.reshape(action, space.shape), space.low, space.high).astype(space.dtype)
