import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rolltree.cli import app

ROLLOUTS = """Task;Quality Label;is_robot;VLM
[b]stack;Successful;true;0,9
[b]stack;FAILED;true;0,2
[b]stack;success;false;0,1
pour;fail;true;0,6
pour;suboptimal;true;0,5
"""


@pytest.fixture(autouse=True)
def rollouts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rollouts.csv").write_text(ROLLOUTS)


def run(line):
    return CliRunner().invoke(app, line.split())


def chosen_in(name):
    return [json.loads(line)["chosen_traj_idx"] for line in Path(name).read_text().splitlines()]


def test_pairs_writes_them_and_says_what_it_skipped():
    result = run("pairs rollouts.csv --out pairs.jsonl")
    assert "2 of 2 possible pairs, by quality_label" in result.stdout
    assert "skipped 1: not a robot's" in result.stdout
    assert chosen_in("pairs.jsonl") == [0, 4]


def test_pairs_writes_a_test_split_beside_the_rest():
    assert run("pairs rollouts.csv --out p.jsonl --held-out 1").exit_code == 0
    assert sorted([chosen_in("p.jsonl"), chosen_in("p.test.jsonl")]) == [[0], [4]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pairs rollouts.csv --out rollouts.csv", "would overwrite"),
        ("pairs rollouts.csv --out p.jsonl --max 0", "above 0"),
        ("pairs rollouts.csv --out p.jsonl --margin 5", "by 5 or more"),
        ("pairs rollouts.csv --out p.jsonl --order bad,good", '"Successful" on line 2'),
        ("pairs . --out p.jsonl", "no episodes"),
        ("reward eval rollouts.csv", "Name one judge"),
    ],
)
def test_bad_input_writes_nothing(line, cause):
    error = run(line).exception
    assert (error.exit_code, cause in str(error)) == (2, True)
    assert [path.read_text() for path in Path().iterdir()] == [ROLLOUTS]


def test_reward_eval_scores_a_column_or_a_function():
    shown = run("reward eval rollouts.csv --scores vlm").stdout
    assert "50.0%" in shown
    assert "[b]stack" in shown
    Path("judge.py").write_text("def score(row): return row['Quality Label'][0] in 'Ss'")
    report = json.loads(run("reward eval rollouts.csv --judge judge.py:score --json").stdout)
    assert (report["overall"]["correct"], report["overall"]["pairs"]) == (2, 2)
