"""What a release stored must open in every later one. Never write these fixtures again."""

import json
import shutil
from pathlib import Path

import pytest
from commands import lines

from rolltree import RobotPolicy, export, load_config, train
from rolltree.episodes import EpisodeStore, Origin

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
