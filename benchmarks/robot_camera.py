"""A camera policy, from a folder that LeRobot recorded to closed loop in `lerobot-eval`.

    make .venv-lerobot/.installed
    .venv-lerobot/bin/python benchmarks/robot_camera.py runs/camera [KEY=VALUE ...]

The task is Meta-World's reach. The state is the hand alone, so only the two cameras show the goal.
A stage whose folder exists is not run again.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import rolltree
from rolltree.datasets.robot.cameras import Cameras, short_name
from rolltree.datasets.robot.lerobot import read_with_timelines
from rolltree.episodes import EpisodeStore
from rolltree.robot.sawyer import View
from rolltree.robot.simulators import make_metaworld, metaworld_expert

SIZE, FPS, EXECUTE, GOALS = 64, 20, 2, 100
VIEWS = {"side": View((0, 0.85, 0.17), 180, -5, 0.5), "front": View((0, 0.85, 0.17), -90, -25, 0.5)}
TRAINING = ["env.observe=both", "robot.horizon=4", "robot.image_size=64"]
TRAINING += ["robot.target_rmse=0.04", "robot.width=96", "robot.layers=2", "train.batch_size=32"]
TRAINING += ["train.steps=3000", "train.sft_learning_rate=3e-3", "eval.episodes=0"]
TRAINING += ["train.schedule=linear", "train.adam_beta1=0.9", "train.loss_mean=episode"]


class Reach(gymnasium.Env):
    """Reach at 20 steps a second, observed as LeRobot's own environments are."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012
    action_space = Box(-1, 1, (4,))
    pixels = Dict({name: Box(0, 255, (SIZE, SIZE, 3), np.uint8) for name in VIEWS})
    observation_space = Dict(pixels=pixels, agent_pos=Box(-2, 2, (4,)))
    task = task_description = "reach"
    _max_episode_steps = 30

    def __init__(self, render_mode="rgb_array"):
        self.render_mode, self.world = render_mode, make_metaworld("reach-v3", 0, image_size=SIZE)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.hidden, _), self.steps = self.world.reset(seed=seed), 0
        return self.observe(), {"is_success": False}

    def step(self, action):
        for _ in range(80 // FPS):
            self.hidden, *_, info = self.world.step(np.clip(action, -1, 1))
        self.steps, won = self.steps + 1, bool(info["success"])
        over = self.steps >= self._max_episode_steps
        return self.observe(), float(won), won, over, {"is_success": won}

    def observe(self):
        self.frames = self.look()
        return {"pixels": self.frames, "agent_pos": np.float32(self.hidden[:4])}

    def look(self):
        return {name: self.world.render(view) for name, view in VIEWS.items()}

    def render(self):
        return self.frames["side"]


def make_env(n_envs=1, use_async_envs=False):
    """What `lerobot-eval` calls."""
    return gymnasium.vector.SyncVectorEnv([Reach] * n_envs)


def with_shuffled_frames(folder):
    _, timelines = read_with_timelines(folder, ["action"])
    cameras = Cameras(folder, timelines)

    class Shuffled(Reach):
        """The cameras show a random moment of the recording."""

        def look(self):
            timeline = timelines[self.np_random.integers(len(timelines))]
            frames = cameras.at(timeline, self.np_random.integers(len(timeline.rows)))
            return {short_name(name): np.asarray(frame) for name, frame in frames.items()}

    return Shuffled


def record(folder, episodes):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    video = {"dtype": "video", "shape": (SIZE, SIZE, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (4,), "names": ["x", "y", "z", "gripper"]}
    features = {f"observation.images.{name}": video for name in VIEWS}
    features |= {"observation.state": vector, "action": vector}
    data = LeRobotDataset.create("benchmarks/reach", FPS, features, root=folder)
    env, expert, random = Reach(), metaworld_expert("reach-v3"), np.random.default_rng(0)
    for seed in range(episodes):
        seen, _ = env.reset(seed=seed)
        # The arm drifts from what is commanded, so that the recording shows corrections.
        drift = random.normal(0, 0.2, 4)
        for _ in range(16):
            row = {f"observation.images.{name}": frame for name, frame in seen["pixels"].items()}
            row |= {"observation.state": seen["agent_pos"], "action": expert(env.hidden)}
            seen, *_ = env.step(row["action"] + drift)
            data.add_frame(row | {"task": env.task})
        data.save_episode(parallel_encoding=False)
    data.finalize()


def closed_loop(run, out, task):
    """Each held-out goal's seed, and whether the policy reached it."""
    if not out.exists():
        settings = {"model.name": run / "model", "env.task": task, "env.instruction": "reach"}
        settings |= {"env.observe": "both", "env.execute": EXECUTE, "rollout.max_concurrent": 8}
        rolltree.evaluate(rolltree.load_config("robot", settings), out, episodes=GOALS)
    return dict(sorted((episode.seed, episode.success) for episode in EpisodeStore.of_run(out)))


def in_lerobot(run, out, first_seed):
    tools, here = Path(sys.executable).parent, Path(__file__).resolve()
    if not out.exists():
        export = [run, "--out", out / "policy", "--execute", str(EXECUTE)]
        subprocess.run([tools / "rolltree-to-lerobot", *export], check=True)
        flags = {"policy.path": out / "policy", "output_dir": out / "eval", "seed": first_seed}
        flags |= {"env.type": "envhub", "env.hub_path": f"{here.parent}:{here.name}"}
        flags |= {"env.trust_remote_code": "true", "eval.use_async_envs": "false"}
        flags |= {"eval.n_episodes": GOALS, "eval.batch_size": 1}
        given = [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run([tools / "lerobot-eval", *given], check=True)
    [task] = json.loads((out / "eval/eval_info.json").read_text())["per_task"]
    return task["metrics"]["successes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--episodes", type=int, default=500)
    options = parser.parse_intermixed_args()
    out, recording = options.out, options.out / "recording"
    if not recording.exists():
        record(recording, options.episodes)
    if not (run := out / "seeing").exists():
        settings = [f"train.data={recording}", *TRAINING, *options.overrides]
        rolltree.train(rolltree.load_config("robot", settings), run)
    ours = closed_loop(run, out / "seeing-test", Reach)
    print(f"with its cameras: {sum(ours.values())} of {GOALS}", flush=True)
    shuffled = closed_loop(run, out / "shuffled-test", with_shuffled_frames(recording))
    print(f"with shuffled frames: {sum(shuffled.values())} of {GOALS}", flush=True)
    theirs = in_lerobot(run, out / "lerobot", min(ours))
    same = sum(a == b for a, b in zip(ours.values(), theirs, strict=True))
    print(f"in lerobot-eval: {sum(theirs)} of {GOALS}, with the same outcome on {same} goals")
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"{sum(usage.ru_utime + usage.ru_stime for usage in usages) / 60:.1f} core minutes")


if __name__ == "__main__":
    main()
