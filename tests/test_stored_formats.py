"""What a release stored must open in every later one. Never write these fixtures again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import lines

from rolltree import RobotPolicy, evaluate, export, load_config, train
from rolltree.episodes import EpisodeStore, Origin
from rolltree.models.config import ModelConfig
from rolltree.models.loading import load_chat
from rolltree.runs.advantage_store import AdvantageStore
from rolltree.runs.resuming import as_it_began
from rolltree.runs.status import read_status

FIXTURES = Path(__file__).parent / "fixtures"


def test_episodes_of_format_1(tmp_path):
    folder = FIXTURES / "episodes-1"
    export(folder, tmp_path / "sessions.jsonl")
    expected = [line | {"token_exact": True} for line in lines(folder / "expected.jsonl")]
    assert lines(tmp_path / "sessions.jsonl") == expected
    seen, failed = EpisodeStore.of_run(folder)
    first, summary, last = seen.sessions
    origins = {span.origin for session in seen.sessions for span in session.spans}
    assert origins == set(Origin) - {Origin.RETOKENIZED}
    assert first.spans[1].image.pixels().size == (4, 2)
    assert first.spans[2].sampling.allowed == ((30, 31),)
    assert seen.messages[0]["content"][0]["image"].source == "photo.png"
    assert (summary.is_summary, last.memory, seen.task) == (True, "notes", {"answer": "007"})
    assert (seen.reward_parts, seen.tools[0]["function"]["name"]) == ({"a": 1.5}, "add")
    assert (failed.reward, failed.error) == (None, "step: broke")


def test_episodes_of_format_2():
    (episode,) = EpisodeStore.of_run(FIXTURES / "episodes-2")
    assert episode.roles == {"writer": {"quality": 2}, "reviewer": {}}
    assert [turn.role for turn in episode.turns] == ["writer", "reviewer"]
    assert (episode.reward, episode.as_role("writer").reward) == (1.5, 1)
    assert [s.spans[1].origin for s in episode.sessions] == ["sampled", "observation"]
    assert '%json {"type": "object"' in episode.sessions[0].spans[1].sampling.grammar


def test_a_run_and_checkpoint_of_format_1_resume(tmp_path, model_folder):
    run = shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    config = run / "config.toml"
    config.write_text(config.read_text().replace('"MODEL"', json.dumps(str(model_folder()))))
    stored = lines(run / "metrics.jsonl")
    train(load_config(config, {"train.steps": 2}), run, resume=True)
    first, second = lines(run / "metrics.jsonl")
    assert [first] == stored
    *_, episode = EpisodeStore.of_run(run)
    assert {span.sampling.version for span in episode.sessions[0].spans if span.sampling} == {1}
    assert second["max_logprob_gap"] == pytest.approx(0, abs=1e-3)


def test_a_robots_model_of_format_1_steers_to_the_origin():
    policy = RobotPolicy.from_pretrained(FIXTURES / "robot-1")
    assert policy.act([0.8, -0.7, 7]).tolist() == [[-1, 1]] * 4


def test_a_robots_model_of_format_2_steers_to_the_origin():
    policy = RobotPolicy.from_pretrained(FIXTURES / "robot-2")
    assert policy.act([0.8, -0.7, 7]).tolist() == [[-1, 1]] * 4


@pytest.fixture
def released_run(tmp_path, model_folder):
    """Two steps on a table that has some questions twice, with a reply format."""
    run = shutil.copytree(FIXTURES / "run-df987ec", tmp_path / "run")
    places = {"MODEL": model_folder(), "DATA": FIXTURES / "run-df987ec-inputs/tasks.csv"}
    for file in (run / "config.toml", run / "model/adapter_config.json"):
        for name, path in places.items():
            file.write_text(file.read_text().replace(f'"{name}"', json.dumps(str(path))))
    return run


def test_status_and_advantages_of_format_1(released_run):
    (warning,) = read_status(released_run).warnings
    assert (warning.step, warning.message) == (1, "A warning of the first step.")
    group = [e for e in EpisodeStore.of_run(released_run) if e.group_id == "1-0"]
    rewards = np.array([episode.reward for episode in group])
    expected = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
    rows = [AdvantageStore(released_run).read(1, episode.episode_id) for episode in group]
    assert [row["advantages"][0] for row in rows] == pytest.approx(expected)
    assert rows[0]["in_format_loss"]


def test_a_saved_models_note_of_format_1_keeps_its_tool_format(released_run, tmp_path):
    moved = shutil.move(released_run / "model", tmp_path / "moved")
    assert load_chat(ModelConfig(name=str(moved))).tool_format == "builtin"


@pytest.mark.parametrize("by", ["its stored config", "the command that began it"])
def test_a_released_run_goes_on_with_the_tasks_and_tokens_of_its_release(released_run, by):
    config = load_config(released_run / "config.toml", {"train.steps": 5})
    if by == "the command that began it":
        given = {"model.name": config.model.name, "env.data": config.env.data, "train.steps": 5}
        config = load_config("qa", given | {"deterministic": True, "rollout.group_size": 4})
    summary = train(config, released_run, resume=True)
    episodes = EpisodeStore.of_run(released_run)
    found = [[e.task["question"], e.sessions[0].token_ids[-2:]] for e in episodes]
    assert found == json.loads((FIXTURES / "run-df987ec-inputs/expected.json").read_text())
    assert summary["change"]["tasks"] == 3


def test_a_released_run_goes_on_in_float32_unless_told_otherwise(released_run):
    configs = [
        load_config(released_run / "config.toml", {"model.device": "cpu"} | given)
        for given in ({}, {"model.compute_dtype": "auto"})
    ]
    found = [as_it_began(config, released_run).model.compute_dtype for config in configs]
    assert found == ["float32", "auto"]


def test_a_released_runs_model_is_evaluated_on_none_of_its_training_tasks(released_run, tmp_path):
    trained = {episode.task["question"] for episode in EpisodeStore.of_run(released_run)}
    config = load_config(released_run / "config.toml", {"model.name": released_run / "model"})
    evaluate(config, tmp_path / "eval")
    scored = {episode.task["question"] for episode in EpisodeStore.of_run(tmp_path / "eval")}
    assert scored
    assert not scored & trained


def test_a_released_robot_run_that_dropped_a_short_episode_goes_on_as_it_began(tmp_path, caplog):
    run = shutil.copytree(FIXTURES / "robot-run-df987ec", tmp_path / "run")
    config, data = run / "config.toml", json.dumps(str(FIXTURES / "lerobot-v3.0"))
    config.write_text(config.read_text().replace('"DATA"', data))
    train(load_config(config, {"train.steps": 4}), run, resume=True)
    losses = [step["loss"] for step in lines(run / "metrics.jsonl")]
    # The release's own, in one run of four steps.
    assert losses == pytest.approx([5.68648, 5.61849, 5.55005, 5.47988], abs=1e-4)
    assert "goes on without them" in caplog.text
