"""Several tasks in one policy."""

import json
from pathlib import Path

import commands
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltree import RobotPolicy, evaluate, load_config, train
from rolltree.episodes import EpisodeStore
from rolltree.errors import InputError
from rolltree.robot.collecting import by_weight

POINT = Path(__file__).with_name("point.py")
FOLDER = Path(__file__).parents[1] / "fixtures/lerobot-v3.0"
SMALL = {"robot.width": 32, "robot.layers": 1, "robot.state_bins": 16, "robot.vocab_size": 32}
SMALL |= {"robot.horizon": 2, "robot.demonstrations": 2, "train.batch_size": 16}
SIMULATED = SMALL | {"env.max_steps": 16, "train.sft_steps": 1, "train.steps": 1}


def part(name, kind, expert):
    env = {"task": f"{POINT}:{kind}", "expert": f"{POINT}:{expert}", "instruction": name}
    return {f"mixture.{name}.env.{key}": value for key, value in env.items()}


BOTH = SIMULATED | part("pull", "Point", "expert") | part("push", "Mirrored", "mirrored_expert")


def test_tasks_that_only_their_instructions_tell_apart_are_learnt_and_scored(tmp_path):
    settings = BOTH | {"robot.demonstrations": 30, "train.sft_steps": 200, "train.steps": 201}
    settings |= {"robot.width": 64, "robot.vocab_size": 128, "robot.layers": 2, "env.max_steps": 24}
    settings |= {"eval.episodes": 20, "mixture.push.weight": 3, "rollout.groups_per_step": 4}
    summary = train(load_config("robot", settings | {"rollout.group_size": 2}), tmp_path / "run")
    for name in ("pull", "push"):
        before, after = (summary[k]["mixture"][name] for k in ("before", "after"))
        assert before["success_rate"] <= 0.3 < 0.8 <= after["success_rate"]
    assert summary["change"]["tasks"] == 20
    *_, step = commands.lines(tmp_path / "run/metrics.jsonl")
    assert [own["episodes"] for own in step["mixture"].values()] == [2, 6]
    assert "adaptive" in step

    policy = RobotPolicy.from_pretrained(tmp_path / "run/model")
    assert np.sign(policy.act([0.8, -0.7, 7], task="pull")[0]).tolist() == [-1, 1]
    assert np.sign(policy.act([0.8, -0.7, 7], task="push")[0]).tolist() == [1, -1]
    config = load_config(tmp_path / "run/config.toml", {"model.name": tmp_path / "run/model"})
    evaluate(config, tmp_path / "film", episodes=2, video=tmp_path / "pull.mp4")
    assert (tmp_path / "pull.mp4").stat().st_size


def test_a_recording_mixes_with_a_simulator_and_has_an_error_for_each_task(tmp_path, capsys):
    settings = SIMULATED | part("centre", "Filmed", "filmed_expert") | {"eval.episodes": 24}
    settings |= {"mixture.arm.env.name": "lerobot", "mixture.arm.env.folder": FOLDER}
    done = commands.run(capsys, "train", "robot", *commands.sets(settings), "--out", tmp_path)
    tasks = json.loads((tmp_path / "model/robot.json").read_text())["tasks"]
    assert tasks == ["pick it up", "put it down", "centre"]
    errors = {}
    for episode in EpisodeStore.of_run(tmp_path / "evaluations/after"):
        if episode.environment == "arm":
            name = f"action_error/{episode.messages[0]['content']}"
            errors.setdefault(name, []).append(episode.reward)
    logged = json.loads((tmp_path / "summary.json").read_text())["after"]["logged"]
    assert logged == pytest.approx({name: np.mean(own) for name, own in errors.items()})
    assert all(name in done.out for name in [*errors, "centre: success"])


@given(st.lists(st.tuples(st.integers(20, 300), st.floats(0.1, 10)), min_size=1, max_size=5))
def test_sft_shows_every_moment_and_gives_each_part_its_share(parts):
    sizes, weights = zip(*parts, strict=True)
    order = by_weight(sizes, weights)
    assert set(order) == set(range(sum(sizes)))
    shares = np.histogram(order, np.cumsum([0, *sizes]))[0] / len(order)
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.02)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"mixture.text.env.name": "qa"}, r"mixture\.text: .* robots mix only with robots"),
        (part("seen", "Filmed", "filmed_expert"), r"seen: .* 2 state values .*\.pull has .* 3 st"),
        ({"mixture.push.env.observe": "both"}, r"mixture\.push: .* cameras .* no camera"),
        ({"mixture.push.env.task": "reech-v3"}, r"mixture\.push: .*reach-v3"),
    ],
)
def test_a_part_that_does_not_fit_is_named(tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        train(load_config("robot", BOTH | more), tmp_path / "run")


def test_parts_with_one_instruction_get_a_warning(tmp_path, caplog):
    settings = BOTH | {"mixture.push.env.instruction": "pull", "eval.episodes": 0}
    train(load_config("robot", settings), tmp_path / "run")
    assert "cannot tell them apart" in caplog.text
