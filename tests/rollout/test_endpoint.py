import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import playing
import pytest
import tiny
import torch
import transformers
from commands import free_port, lines, slow, write_lines
from mock_server import FAILED_COMPLETIONS, answering

from rolltree import evaluate, export, load_config, train
from rolltree.chat.plain import as_parts
from rolltree.chat.template import Chat
from rolltree.config.rollout import GroupRewardConfig
from rolltree.config.train import TrainConfig
from rolltree.engines.config import EndpointConfig
from rolltree.envs.hosting import EnvironmentFailed
from rolltree.episodes import EpisodeStore, FinishReason
from rolltree.errors import InputError
from rolltree.rollout.endpoint import EndpointSampler, _api_messages
from rolltree.rollout.judge import Judge

KEY = "sk-made-up-for-this-test"


def says(content=None, *calls, finish="stop"):
    entries = [{"id": "x", "function": {"name": "add", "arguments": text}} for text in calls]
    message = {"role": "assistant", "content": content, "tool_calls": entries}
    return 200, {"choices": [{"message": message, "finish_reason": finish}]}


@contextmanager
def endpoint(*replies, **settings):
    """An actor whose server greets it and then gives these replies, and the requests it got."""
    waiting, requests = [says("Hello."), *replies], []

    def answer(path, body, headers):
        requests.append(body | {"path": path, "key": headers["Authorization"]})
        return waiting.pop(0)

    with answering(answer) as url:
        yield EndpointSampler(EndpointConfig(url=f"{url}/v1", model="m", **settings), 0.5), requests


def test_tool_calls_go_both_ways_and_bad_arguments_get_an_error(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    replies = [says(None, '{"n": 3,'), says("So.", '{"n": 3}', '{"n": 4}'), says("Done.")]
    with endpoint(*replies, key_variable="MY_KEY", omit=["seed"]) as (actor, requests):
        episode = playing.play(playing.rollout_setup(playing.Adding), actor)
    assert (episode.reward, episode.counts["invalid_calls"], episode.token_exact) == (7, 1, False)
    last = requests[-1]
    assert (last["path"], last["key"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (last["temperature"], last["max_tokens"], "seed" in last) == (0.5, 128, False)
    assert last["tools"][0]["function"]["name"] == "add"
    *_, error, said, first, second = last["messages"]
    assert "Error in the arguments of add" in error["content"]
    assert [json.loads(c["function"]["arguments"])["n"] for c in said["tool_calls"]] == [3, 4]
    assert [c["id"] for c in said["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    with pytest.raises(InputError, match="not token-exact"):
        TrainConfig().build_algorithm().make_batch([[episode, episode]])


def test_tags_in_a_builtin_calls_argument_are_text():
    call = says('<think>So.</think>add {"n": 2, "unit": "<think>x</think>"}')
    with endpoint(call, says("Done."), tool_format="builtin") as (actor, _):
        episode = playing.play(playing.rollout_setup(playing.Adding), actor)
    assert (
        episode.messages[2]["tool_calls"][0]["function"]["arguments"]["unit"] == "<think>x</think>"
    )


def test_tools_can_be_listed_in_the_prompt():
    with endpoint(says('add {"n": 2}'), says("Done."), tool_format="builtin") as (actor, requests):
        assert playing.play(playing.rollout_setup(playing.Adding), actor).reward == 2
    assert ("tools" in requests[-1], requests[-1]["key"]) == (False, None)
    assert "Tools:\n- add" in requests[-1]["messages"][0]["content"]


def test_a_tools_image_follows_its_results_as_the_users():
    shown = [{"type": "text", "text": "See."}, {"type": "image", "image": tiny.picture(0)}]
    results = [{"role": "tool", "tool_call_id": name, "content": shown} for name in "ab"]
    first, second, images = _api_messages(results)
    assert (first["content"], second["role"], images["role"]) == ("See.", "tool", "user")
    assert [p["image_url"]["url"][:22] for p in images["content"]] == ["data:image/png;base64,"] * 2


@pytest.mark.parametrize(
    ("replies", "finish", "error"),
    [
        ([(429, "slow down"), says("Done.")], FinishReason.TERMINATED, None),
        ([says("Let me th", finish="abort"), says("Done.")], FinishReason.TERMINATED, None),
        ([says("Let me th", finish="content_filter")], FinishReason.ERROR, "content filter"),
        ([says("Let me th", finish="length")], FinishReason.MAX_NEW_TOKENS, None),
        ([says(None, finish="length")], FinishReason.MAX_NEW_TOKENS, None),
        ([(200, {"choices": []})], FinishReason.ERROR, "gave no chat completion"),
        ([(401, {"error": {"message": f"{KEY} is spent"}})], FinishReason.ERROR, "[key] is spent"),
    ],
)
def test_a_failed_request_is_no_reward_of_zero(monkeypatch, replies, finish, error):
    monkeypatch.setenv("MY_KEY", KEY)
    with endpoint(*replies, key_variable="MY_KEY") as (actor, _):
        episode = playing.play(playing.rollout_setup(playing.Adding), actor)
    assert (episode.finish_reason, episode.reward is None) == (finish, bool(error))
    assert not error or error in episode.error


@pytest.mark.parametrize(("reply", "message"), FAILED_COMPLETIONS)
def test_a_failure_under_status_200_is_not_graded(reply, message):
    with endpoint((200, reply), retry_seconds=0) as (actor, _):
        episode = playing.play(playing.rollout_setup(playing.Adding), actor)
    assert (episode.reward, message in episode.error) == (None, True)


def test_scores_in_a_judges_aborted_reply_do_not_count():
    finishes = ["error", "stop", "stop", "abort"]

    def judge(path, body, headers):
        ids = re.findall(r'"(\S+)": score', body["messages"][0]["content"])
        return says(json.dumps(dict.fromkeys(ids, 1)), finish=finishes.pop(0))

    config = GroupRewardConfig(name="judge", rubric="Be kind.")
    with answering(judge) as url:
        Judge(config, EndpointConfig(url=url, model="m"))
        hasty = Judge(config, EndpointConfig(url=url, model="m", retry_seconds=0))
        with pytest.raises(EnvironmentFailed, match="finish_reason abort"):
            hasty.score([playing.play(playing.rollout_setup(playing.Adding), playing.Says("No."))])


@pytest.mark.parametrize("summary", [says("Half a", finish="abort"), says(None, finish="length")])
def test_an_aborted_or_empty_summary_does_not_become_the_memory(model_folder, tmp_path, summary):
    replies = iter([says("Hello.")])
    settings = {"model.name": model_folder(), "endpoint.model": "m", "endpoint.retry_seconds": 0}
    settings |= {"context.condenser": "endpoint", "context.max_tokens": 900}
    settings |= {"context.memory_tokens": 6, "rollout.max_new_tokens": 64}
    settings |= {"model.tool_format": "builtin"}
    with answering(lambda *_: next(replies, summary)) as url:
        config = load_config("research", settings | {"endpoint.url": url})
        evaluate(config, tmp_path, episodes=1, policy="scripted")
    (episode,) = EpisodeStore.of_run(tmp_path)
    assert episode.counts["condenser_failures"] > 0
    assert not any("Half" in (session.memory or "") for session in episode.sessions)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"endpoint.key_variable": KEY}, "holds no key"),
        ({"endpoint.api_key": KEY}, "keys are never stored"),
        ({"endpoint.url": f"http://me:{KEY}@127.0.0.1/v1"}, "no password"),
        ({"endpoint.model": None}, "needs endpoint.url and endpoint.model"),
        ({"endpoint.retry_seconds": 0}, "no answer"),
    ],
)
def test_a_wrong_endpoint_is_found_at_the_start(tmp_path, settings, message):
    usual = {"endpoint.url": f"http://127.0.0.1:{free_port()}/v1", "endpoint.model": "m"}
    with pytest.raises(InputError, match=message) as found:
        evaluate(load_config("qa", usual | settings), tmp_path / "run", policy="endpoint")
    assert KEY not in str(found.value)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def served(model_folder, tmp_path_factory):
    """`transformers serve`, and the settings that lead to it."""
    pytest.importorskip("openai", reason="`transformers serve` needs openai")
    port, model, log = free_port(), str(model_folder()), tmp_path_factory.mktemp("serve") / "log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        while True:
            assert server.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.1)
        url = f"http://127.0.0.1:{port}/v1"
        yield {"model.name": model, "endpoint.url": url, "endpoint.model": model}
    finally:
        server.kill()
        server.wait()


def greedy(model, messages, tokens):
    words = tiny.tokenizer()
    ids = words.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    written = network.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)
    return words.decode(written[0, len(ids) :], skip_special_tokens=True)


@slow
def test_a_real_server_is_evaluated_and_teaches(served, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    data = write_lines(tmp_path / "tasks.jsonl", [{"question": q, "answer": "a"} for q in "xy"])
    settings = served | {"env.data": str(data), "endpoint.key_variable": "MY_KEY"}
    # Its random bytes take more tokens once they are text.
    settings |= {"endpoint.options": {"max_tokens": 6}, "rollout.max_new_tokens": 40}
    figures = evaluate(load_config("qa", settings), tmp_path / "eval", policy="endpoint")
    assert (figures["episodes"], figures["errors"], figures["token_exact"]) == (2, 0, False)
    for episode in EpisodeStore.of_run(tmp_path / "eval"):
        asked, said = episode.messages
        assert said["content"] == greedy(served["model.name"], [asked], 6).strip() != ""
    export(tmp_path / "eval", tmp_path / "sessions.jsonl")
    assert [line["token_exact"] for line in lines(tmp_path / "sessions.jsonl")] == [False] * 2
    with pytest.raises(InputError, match="not token-exact"):
        export(tmp_path / "eval", tmp_path / "batch.parquet", format="verl")

    settings |= {"train.teacher": "endpoint", "train.batch_size": 2, "train.steps": 2}
    settings |= {"eval.episodes": 0, "train.learning_rate": 0.01}
    with pytest.raises(InputError, match="only SFT can train on them"):
        train(load_config("qa", settings), tmp_path / "run")
    train(load_config("qa", settings | {"train.algorithm": "sft"}), tmp_path / "run")
    first, second = lines(tmp_path / "run" / "metrics.jsonl")
    assert second["loss"] < first["loss"]
    assert not any(episode.token_exact for episode in EpisodeStore.of_run(tmp_path / "run"))
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@slow
def test_a_real_server_condenses_and_the_episode_stays_exact(served, tmp_path):
    settings = served | {"context.condenser": "endpoint", "context.max_tokens": 900}
    settings |= {"context.memory_tokens": 6, "rollout.max_new_tokens": 64}
    evaluate(load_config("research", settings), tmp_path, episodes=1, policy="scripted")
    (episode,) = EpisodeStore.of_run(tmp_path)
    assert (episode.token_exact, "condenser_failures" in episode.counts) == (True, False)
    memory = episode.sessions[-1].memory
    assert memory in Chat(tiny.tokenizer()).codec.decode(episode.sessions[-1].token_ids)
    assert "Queries made" not in memory


def thinks(reasoning, content=None, *calls, field="reasoning_content"):
    """`calls` are ids. Gemini signs a call, and OpenAI adds fields that no request may have."""
    status, completion = says(content, *['{"n":1}'] * len(calls))
    message = completion["choices"][0]["message"]
    message |= {field: reasoning, "refusal": None, "annotations": []}
    for entry, name in zip(message["tool_calls"], calls, strict=True):
        entry |= {"id": name, "type": "function", "extra_content": {"signature": f"of {name}"}}
    return status, completion


LONG = "Let me think about it. " * 60


@pytest.mark.parametrize(
    "reply",
    [
        thinks(LONG, "Paris"),
        thinks(LONG, "Paris", field="reasoning"),
        says(f"<think>{LONG}</think>Paris"),
        says([{"type": "thinking", "thinking": as_parts(LONG)}, *as_parts("Paris")]),
    ],
)
@pytest.mark.parametrize("window", [2000, 200])
def test_an_answer_after_long_reasoning_is_marked(model_folder, tmp_path, caplog, reply, window):
    data = write_lines(tmp_path / "tasks.jsonl", [{"question": "Capital?", "answer": "Paris"}])
    settings = {"model.name": model_folder(), "env.data": data, "endpoint.model": "m"}
    settings |= {"rollout.max_new_tokens": 64, "context.max_tokens": window}
    with answering(lambda *_: reply) as url:
        config = load_config("qa", settings | {"endpoint.url": url})
        assert evaluate(config, tmp_path / "run", policy="endpoint")["mean_reward"] == 1
    (episode,) = EpisodeStore.of_run(tmp_path / "run")
    kept = episode.messages[-1].get("reasoning_content") == LONG.strip()
    assert (kept, "left out" in caplog.text) == (window == 2000, window == 200)
    assert len(episode.sessions[0]) <= window


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("window", [4096, 480])
def test_reasoning_and_the_ids_of_calls_go_back_as_they_came(field, window):
    thoughts = [" First.\n", "", LONG, "Again.", "More.", "Still.", "Last."]
    replies = [
        thinks(t, None, f"call_{i}a", f"call_{i}b", field=field) for i, t in enumerate(thoughts)
    ]
    with endpoint(*replies, says("Done.")) as (actor, requests):
        episode = playing.play(playing.rollout_setup(playing.Adding, window=window), actor)
    assert (episode.reward, len(episode.sessions) > 1) == (14, window == 480)
    for turns, request in enumerate(requests[2:], 1):
        said = [m for m in request["messages"] if m["role"] == "assistant"]
        came = [reply["choices"][0]["message"] for _, reply in replies[:turns]][-len(said) :]
        assert said == [
            {"role": "assistant", "content": "", field: m[field], "tool_calls": m["tool_calls"]}
            for m in came
        ]
        answered = [m["tool_call_id"] for m in request["messages"] if m["role"] == "tool"]
        assert answered == [entry["id"] for m in came for entry in m["tool_calls"]]
