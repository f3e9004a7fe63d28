"""`rolltree eval RUN`, with the run's own model and with a server's."""

import json
from contextlib import contextmanager

import commands
import pytest
from mock_server import answering

from rolltree import compare, load_config, train
from rolltree.episodes import EpisodeStore

AGENT = """
import httpx

TOOL = {"type": "function", "function": {"name": "answer", "parameters": {"type": "object"}}}

def solve(prompt, base_url, api_key):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "tools": [TOOL]}
    headers = {"authorization": f"Bearer {api_key}"}
    reply = httpx.post(f"{base_url}/chat/completions", json=body, headers=headers).json()
    return "a" if reply["choices"][0]["message"].get("tool_calls") else "no call"
"""
CALL = {"id": "1", "type": "function", "function": {"name": "answer", "arguments": "{}"}}


@pytest.fixture(scope="module", params=["qa", "agent"])
def run(request, model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    rows = [{"question": f"Q{n}", "answer": "a", "odd": n % 2} for n in range(30)]
    settings = {"model.name": model_folder(), "train.steps": 1, "eval.episodes": 4}
    settings |= {"env.data": commands.write_lines(root / "train.jsonl", rows[:10])}
    settings |= {"env.eval_data": commands.write_lines(root / "test.jsonl", rows[10:])}
    settings |= {"rollout.max_new_tokens": 2, "rollout.group_size": 2, "rollout.groups_per_step": 1}
    if request.param == "agent":
        (root / "agent.py").write_text(AGENT)
        settings["env.function"] = f"{root}/agent.py:solve"
    train(load_config(request.param, settings), root / "run")
    return root / "run"


@contextmanager
def server(*names, message=None, finish_reason="stop"):
    requests, message = [], message or {"content": "a", "tool_calls": [CALL]}

    def answer(path, body, headers):
        requests.append((body, headers["Authorization"]))
        if path == "/v1/models":
            return 200, {"data": [{"id": name} for name in names]}
        if path != "/v1/chat/completions":
            return 404, "Not found"
        said = message if "tools" in body or finish_reason != "stop" else {"content": "a"}
        return 200, {"choices": [{"message": said, "finish_reason": finish_reason}]}

    with answering(answer) as url:
        yield f"{url}/v1", requests


def task_ids(folder):
    return sorted(episode.task_id for episode in EpisodeStore.of_run(folder))


def test_a_server_plays_the_runs_held_out_tasks_and_is_paired_with_it(
    run, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("JUDGE_KEY", "sk-of-the-judge")
    judge = {"endpoint.key_variable": "JUDGE_KEY", "endpoint.options.reasoning_effort": "high"}
    with server("mine") as (url, requests):
        command = ["eval", run, "--url", url, "--out", tmp_path / "out", "--by", "odd"]
        done = commands.run(capsys, *command, *commands.sets(judge))
    assert done.code == 0, done.err
    assert "paired on 4 of 4 tasks" in done.out
    assert "success 0.0% -> 100.0%" in done.out
    assert task_ids(tmp_path / "out") == task_ids(run / "evaluations/after")
    body, key = requests[-1]
    assert (body["model"], body["temperature"], key) == ("mine", 0, None)
    assert "reasoning_effort" not in body
    assert compare(run, tmp_path / "out")["settings"]["server.model"] == [None, "mine"]


def test_a_reply_that_the_server_cut_to_nothing_counts_as_a_failure(run, tmp_path, capsys):
    with server("mine", message={"content": ""}, finish_reason="length") as (url, _):
        commands.run(capsys, "eval", run, "--url", url, "--out", tmp_path / "out")
    endings = [(e.finish_reason, e.reward, e.error) for e in EpisodeStore.of_run(tmp_path / "out")]
    assert endings == [("max_new_tokens", 0, None)] * 4


@pytest.mark.parametrize("run", ["qa"], indirect=True)
def test_a_runs_folder_stands_for_its_trained_model(run, tmp_path, capsys):
    assert commands.run(capsys, "eval", run, "--out", tmp_path / "out").code == 0
    again, after = (
        [episode.sessions[0].logprobs[-1] for episode in EpisodeStore.of_run(folder)]
        for folder in (tmp_path / "out", run / "evaluations/after")
    )
    assert again == pytest.approx(after, abs=1e-4)
    assert compare(run, tmp_path / "out")["settings"]["model.name"][1] == str(run / "model")
    assert json.loads(commands.run(capsys, "compare", run, "--json").out)["tasks"] == 4


@pytest.mark.parametrize("run", ["qa"], indirect=True)
def test_a_server_that_cannot_be_scored_is_refused_at_the_start(run, tmp_path, capsys):
    with server("one", "two") as (url, _):
        for arguments, cause in [
            ([run, "--url", url], "has one, two. Give --model."),
            ([run, "--url", url.removesuffix("/v1")], "Give the URL with its /v1"),
            ([run, "--url", url.replace("//", "//me:secret@")], "may hold no password"),
            ([run, "--url", url, "--policy", "random"], "not both"),
            ([run, "--model", "one"], "names a model at --url"),
            ([tmp_path, "--url", url], "is no run"),
        ]:
            done = commands.run(capsys, "eval", *arguments, "--out", tmp_path / "out")
            assert (done.code, cause in done.err, "secret" in done.err) == (2, True, False), done
    assert not (tmp_path / "out").exists()
