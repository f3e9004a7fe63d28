"""Against the real `lerobot` package. `make test-lerobot` runs these."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from robot import lerobot_writer, point

from rolltree import RobotPolicy, evaluate, load_config, train
from rolltree.datasets.robot.cameras import Cameras
from rolltree.datasets.robot.lerobot import read_with_timelines
from rolltree.episodes import EpisodeStore

pytestmark = pytest.mark.skipif(not find_spec("lerobot"), reason="`make test-lerobot` runs these")

TOOLS = Path(sys.executable).parent
SETTINGS = {"env.task": f"{point.__file__}:Filmed", "env.expert": f"{point.__file__}:filmed_expert"}
SETTINGS |= {"env.observe": "both", "env.instruction": "centre", "env.execute": 2}
SETTINGS |= {"env.max_steps": 20, "robot.demonstrations": 60, "robot.horizon": 4}
SETTINGS |= {"robot.width": 32, "robot.layers": 1, "robot.image_size": 32, "robot.state_bins": 16}
SETTINGS |= {"train.sft_steps": 100, "train.steps": 100}
SETTINGS |= {"train.batch_size": 16, "eval.episodes": 0}


def command(name, *arguments):
    return subprocess.run([TOOLS / name, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    train(load_config("robot", SETTINGS), folder / "run")
    done = command(
        "rolltree-to-lerobot", folder / "run", "--out", folder / "policy", "--execute", 2
    )
    assert done.returncode == 0, done.stderr
    return folder


def test_we_read_the_pixels_that_lerobot_reads_from_what_it_writes(tmp_path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    lerobot_writer.write(root := tmp_path / "data")
    theirs = LeRobotDataset("tests/tiny", root=root, video_backend="pyav")
    recording, timelines = read_with_timelines(root, ["action"])
    cameras = Cameras(root, timelines)
    for index in range(sum(lerobot_writer.LENGTHS)):
        row = theirs[index]
        episode, frame = int(row["episode_index"]), int(row["frame_index"])
        assert recording.episodes[episode].task_at(frame) == row["task"]
        for name in lerobot_writer.CAMERAS:
            expected = (255 * row[name]).round().permute(1, 2, 0).numpy()
            assert np.array_equal(cameras.at(timelines[episode], frame)[name], expected)


def test_lerobot_eval_plays_the_episodes_that_we_play(folder):
    config = load_config("robot", SETTINGS | {"model.name": folder / "run/model"})
    evaluate(config, folder / "ours", episodes=8)
    ours = sorted(EpisodeStore.of_run(folder / "ours"), key=lambda episode: episode.seed)
    flags = {"policy.path": folder / "policy", "output_dir": folder / "theirs"}
    flags |= {"env.type": "envhub", "env.hub_path": f"{Path(point.__file__).parent}:point.py"}
    flags |= {"env.trust_remote_code": "true", "eval.use_async_envs": "false"}
    flags |= {"seed": ours[0].seed, "eval.n_episodes": 8, "eval.batch_size": 4}
    done = command("lerobot-eval", *(f"--{name}={value}" for name, value in flags.items()))
    assert done.returncode == 0, done.stderr
    [task] = json.loads((folder / "theirs/eval_info.json").read_text())["per_task"]
    assert task["metrics"]["successes"] == [episode.success for episode in ours]
    assert any(task["metrics"]["successes"])
    rewards = [episode.reward_parts["task"] for episode in ours]
    assert task["metrics"]["sum_rewards"] == pytest.approx(rewards, rel=1e-4)


def test_an_arms_observation_gets_our_chunk_also_after_lerobot_saves_the_policy(folder, tmp_path):
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors
    from lerobot.policies.utils import prepare_observation_for_inference
    from lerobot.utils.import_utils import register_third_party_plugins

    register_third_party_plugins()
    get_policy_class("rolltree").from_pretrained(folder / "policy").save_pretrained(tmp_path)
    policy = get_policy_class("rolltree").from_pretrained(tmp_path)
    before, after = make_pre_post_processors(policy.config, folder / "policy")
    seen, _ = point.Filmed().reset(seed=3)
    ours = RobotPolicy.from_pretrained(folder / "run/model")
    chunk = ours.act(seen["agent_pos"], frame=seen["pixels"])
    arm = {f"observation.images.{name}": frame for name, frame in seen["pixels"].items()}
    arm |= {"observation.state": seen["agent_pos"]}
    batch = before(prepare_observation_for_inference(arm, torch.device("cpu"), "centre"))
    with torch.inference_mode():
        steps = [after(policy.select_action(batch))[0].numpy() for _ in range(3)]
    np.testing.assert_allclose(steps, chunk[[0, 1, 0]], atol=1e-6)
    assert policy.chunk_inference_spec().execution_steps == 2


def test_a_bad_export_gets_one_line_and_leaves_nothing(folder, tmp_path):
    done = command("rolltree-to-lerobot", folder / "run", "--out", tmp_path / "x", "--execute", 9)
    assert (done.returncode, done.stderr.splitlines()[-1][-20:]) == (2, "a chunk has 4 steps.")
    assert not list(tmp_path.iterdir())
