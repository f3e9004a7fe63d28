"""A Gymnasium environment that a tiny model learns in seconds."""

import gymnasium
import numpy as np


class Point(gymnasium.Env):
    """Steer a point to the origin. The state's last value never changes."""

    observation_space = gymnasium.spaces.Box(-9, 9, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    pace = 0.1
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.choice([-1, 1], 2) * self.np_random.uniform(0.5, 1, 2)
        return np.float32([*self.place, 7]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place = self.place + self.pace * action
        distance = np.linalg.norm(self.place)
        return np.float32([*self.place, 7]), -distance, False, False, {"success": distance < 0.25}

    def render(self):
        frame = np.zeros((32, 32, 3), np.uint8)
        frame[tuple(np.clip(16 + 12 * self.place, 0, 31).astype(int))] = 255
        return frame


def expert(observation):
    return -3 * observation[:2]


class Filmed(Point):
    """The same, observed as LeRobot's environments are."""

    frame = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    observation_space = gymnasium.spaces.Dict(
        pixels=gymnasium.spaces.Dict(left=frame, right=frame),
        agent_pos=gymnasium.spaces.Box(-9, 9, (2,)),
    )
    task_description = "centre"
    _max_episode_steps = 20

    def __init__(self, render_mode="rgb_array"):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"is_success": False}

    def step(self, action):
        _, reward, *_, info = super().step(action)
        won = bool(info["success"])
        return self.observe(), reward, won, False, {"is_success": won}

    def observe(self):
        pixels = {"left": self.render(), "right": np.fliplr(self.render()).copy()}
        return {"pixels": pixels, "agent_pos": np.float32(self.place)}


def filmed_expert(observation):
    return expert(observation["agent_pos"])


def make_env(n_envs=1, use_async_envs=False):
    """What `lerobot-eval` calls."""
    return gymnasium.vector.SyncVectorEnv([Filmed] * n_envs)


class Mirrored(Point):
    """It shows the same states as `Point`, and needs the opposite actions."""

    pace = -0.1


def mirrored_expert(observation):
    return -expert(observation)
