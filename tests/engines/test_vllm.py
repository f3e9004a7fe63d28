"""What needs no real server, against a mock that samples with plain transformers.

test_vllm_server.py holds vLLM itself to the same protocol.
"""

import threading
from collections import defaultdict
from contextlib import ExitStack

import pytest
import tiny
from agent_playing import HELLO, Clients, structured_agent, trained
from commands import free_port, lines
from mock_server import answering
from mock_vllm import MockVllm

from rolltree import Progress, load_config, train
from rolltree.engines.config import VllmConfig
from rolltree.engines.vllm_server import VllmServer
from rolltree.episodes import EpisodeStore
from rolltree.errors import InputError, RunError
from rolltree.training.trainer import Trainer


@pytest.fixture
def run(model_folder, tmp_path):
    def run(*servers, progress=None, resume=False, **settings):
        base = {"model.name": str(model_folder()), "eval.episodes": 0, "train.steps": 3}
        base |= {"rollout.group_size": 2, "rollout.groups_per_step": 2}
        base |= {"group_reward.name": lambda group: [*range(len(group))]}  # So that rewards differ.
        base |= {"rollout.max_new_tokens": 3, "rollout.temperature": 0.8}
        base |= {"train.learning_rate": 0.01}
        with ExitStack() as stack:
            base["vllm.urls"] = ",".join(stack.enter_context(answering(s)) for s in servers) or []
            base |= {key.replace("__", "."): value for key, value in settings.items()}
            train(load_config("qa", base), tmp_path / "run", progress=progress, resume=resume)
        return lines(tmp_path / "run" / "metrics.jsonl")

    return run


def test_groups_stay_on_one_server_and_each_update_reaches_all(run, model_folder, tmp_path):
    servers = [MockVllm(model_folder()) for _ in range(2)]

    class Restarts(Progress):
        def begin(self, what, total=None):
            servers[0].models = {"base": servers[0].models["base"]}

    metrics = run(*servers, progress=Restarts(), rollout__min_new_tokens=1)
    assert all(line["max_logprob_gap"] < 1e-4 < line["grad_norm"] for line in metrics)
    homes = defaultdict(set)
    for episode in EpisodeStore.of_run(tmp_path / "run"):
        prompt, first, *_ = episode.sessions[0].spans
        second_request = prompt.tokens + first.tokens
        homes[episode.group_id] |= {i for i, s in enumerate(servers) if second_request in s.prompts}
    assert list(homes.values()) == [{0}, {1}] * 3
    assert [list(server.models) for server in servers] == [["base"]] * 2
    assert not (tmp_path / "run" / "adapters").exists()


def test_an_agents_stop_sequence_cuts_what_the_server_sampled(run, model_folder, tmp_path):
    def agent(base_url, api_key):
        clients, stop = Clients(base_url, api_key), list("aeiou")
        reply = clients.say([*HELLO, clients.say(HELLO, stop=stop), *HELLO], stop=stop)
        return len(reply["content"])

    settings = dict(env__name="agent", env__function=agent, rollout__max_new_tokens=12)
    (metrics,) = run(MockVllm(model_folder()), train__steps=1, **settings)
    assert (metrics["errors"], metrics["mean_sessions"]) == (0, 1)
    assert metrics["max_logprob_gap"] < 1e-4
    turns = [turn for episode in EpisodeStore.of_run(tmp_path / "run") for turn in trained(episode)]
    assert min(map(len, turns)) < 12
    assert not any({*"aeiou"} & {*tiny.tokenizer().decode(turn[:-1])} for turn in turns)


@pytest.mark.parametrize("kind", ["schema", "pattern"])
def test_free_text_in_a_format_is_sampled_as_the_trainer_scores_it(run, model_folder, kind):
    settings = dict(env__name="agent", env__function=structured_agent)
    if kind == "pattern":
        settings = dict(rollout__reply_format="<[^a-m]{2,5}>[^a-m]{3}")
    (metrics,) = run(
        MockVllm(model_folder()), train__steps=1, rollout__max_new_tokens=60, **settings
    )
    assert (metrics["errors"], metrics["finish_reasons"]) == (0, {"terminated": 4})
    assert metrics["max_logprob_gap"] < 1e-4


def test_only_evaluation_asks_the_server_to_cut_the_tail(run, model_folder):
    server, asked = MockVllm(model_folder()), set()

    def noting(path, body, headers):
        if path == "/v1/completions":
            asked.add((body["temperature"], body["top_k"], body["top_p"]))
        return server(path, body, headers)

    tail = dict(eval__temperature=1.5, eval__top_k=5, eval__top_p=0.5)
    run(noting, train__steps=1, eval__episodes=1, **tail)
    assert {(0.8, -1, 1), (1.5, 5, 0.5)} <= asked
    assert all((temperature == 1.5) == (top_k == 5) for temperature, top_k, _ in asked)


def test_sampling_goes_on_during_the_update_and_is_that_far_behind(
    run, model_folder, tmp_path, monkeypatch
):
    server, updating, overlapped = MockVllm(model_folder()), threading.Event(), []
    update, begun = Trainer.forward_backward, []

    def held(path, body, headers):
        # The second step's requests are answered only once the first update has begun.
        if body and tuple(body.get("prompt", ())) in begun:
            overlapped.append(updating.wait(20))
        return server(path, body, headers)

    def watched(*arguments):
        if not updating.is_set():
            server.asked.clear()
            updating.set()
            overlapped.append(server.asked.wait(20))
        return update(*arguments)

    run(train__steps=2)
    first, second = (
        {
            e.sessions[0].spans[0].tokens
            for e in EpisodeStore.of_run(tmp_path / "run")
            if e.group_id[0] == n
        }
        for n in "12"
    )
    begun += second - first
    (tmp_path / "run").rename(tmp_path / "local")
    monkeypatch.setattr(Trainer, "forward_backward", watched)
    metrics = run(held, vllm__ahead=2, train__steps=4, train__importance_cap=1.01)
    assert overlapped == [True] * 5
    assert [line["staleness"] for line in metrics] == [0, 1, 2, 2]
    assert [line["capped_tokens"] > 0 for line in metrics] == [False, True, True, True]


def test_a_server_that_stays_down_stops_the_run_with_a_checkpoint(run, model_folder):
    server = MockVllm(model_folder())

    class Stops(Progress):
        def step(self, metrics, episodes, decode):
            server.down = True

    with pytest.raises(RunError, match=r"status 503: down\. Gave up after 0\.3 s"):
        run(server, progress=Stops(), vllm__retry_seconds=0.3, train__steps=2)
    server.down = False
    first, second = run(server, resume=True, train__steps=2)
    assert (first["step"], second["max_logprob_gap"] < 1e-4) == (1, True)


def test_a_request_that_the_server_aborts_is_sent_again():
    def completion(finish, *ids):
        choice = {"finish_reason": finish, "token_ids": ids, "prompt_token_ids": [5]}
        return 200, {"choices": [choice | {"logprobs": {"token_logprobs": [-1] * len(ids)}}]}

    def sample(*replies, **settings):
        waiting = [(200, {"data": [{"id": "base", "parent": None, "max_model_len": 9}]}), *replies]
        with answering(lambda *_: waiting.pop(0)) as url:
            return VllmServer(url, VllmConfig(**settings)).sample(None, [tiny.prompt(5)], {})

    assert sample(completion("abort"), completion("error", 6), completion("stop", 7)) == [(7, -1)]
    with pytest.raises(RunError, match="finish_reason abort"):
        sample(completion("abort", 6), retry_seconds=0)
    with pytest.raises(RunError, match="without any tokens"):
        sample(completion("stop"))


@pytest.mark.parametrize(
    ("model", "fault", "message"),
    [
        ("llama", dict(raw=True), "--logprobs-mode processed_logprobs"),
        ("llama", dict(words=tiny.tokenizer(added=["zebras"])), "another tokenizer"),
        ("llama", dict(longest=100), "takes 100 tokens, and a session may have 4096"),
        ("qwen2", {}, "serves another model"),
    ],
)
def test_a_wrong_server_is_found_at_the_start(run, model_folder, tmp_path, model, fault, message):
    with pytest.raises(InputError, match=message):
        run(MockVllm(model_folder(model), **fault))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.temperature": 3}, "rollout.temperature: vLLM samples at 0, or from 0.01 to 2"),
        ({"eval.temperature": 0.001}, "eval.temperature"),
        ({"model.lora_rank": 0}, "model.lora_rank"),
        ({"model.train_vision": True}, "model.train_vision"),
        ({"deterministic": True}, "deterministic"),
        ({"vllm.urls": [], "vllm.ahead": 1}, "vllm.ahead"),
        ({"vllm.urls": "localhost:8000"}, "expected a URL"),
        ({"vllm.retry_seconds": 0}, "/v1/models: no answer"),
    ],
)
def test_what_vllm_cannot_do_is_refused_by_name(run, settings, message):
    with pytest.raises(InputError, match=message):
        run(**{"vllm.urls": f"http://127.0.0.1:{free_port()}"} | settings)
