"""Against a real vLLM server: make test-vllm"""

import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import launching
import psutil
import pytest
import tiny
import transformers
from agent_playing import structured_agent
from commands import free_port, lines, write_lines

from rolltree import Progress, evaluate, load_config, train
from rolltree.episodes import EpisodeStore, Origin
from rolltree.errors import InputError

pytestmark = [
    pytest.mark.skipif(not os.environ.get("ROLLTREE_VLLM"), reason="`make test-vllm` runs this"),
    pytest.mark.timeout(900),
]

PYTHON = Path(__file__).parents[2] / ".venv-vllm" / "bin" / "python"
ENVIRONMENT = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
EXACT = ("--logprobs-mode", "processed_logprobs")


class Server:
    def __init__(self, model, log, *options):
        self.model, self.port, self.log = str(model), free_port(), log
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
        self.command += ["--host", "127.0.0.1", "--port", str(self.port), "--dtype", "float32"]
        # On a CPU, vLLM crashes where it splits the prompt of a request that has a seed.
        self.command += ["--max-model-len", "512", "--no-enable-chunked-prefill"]
        self.command += ["--enforce-eager", "--enable-lora", "--max-loras", "2", *options]

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                env=os.environ | ENVIRONMENT,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def models(self):
        return [model["id"] for model in httpx.get(f"{self.url}/v1/models").json()["data"]]


@contextmanager
def serving(*arguments):
    server = Server(*arguments)
    server.start()
    try:
        while True:
            assert server.process.poll() is None, server.log.read_text()[-4000:]
            with suppress(httpx.TransportError):
                server.models()
                break
            time.sleep(0.5)
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A random model with ids that have no token, and with a generation config to be ignored."""
    folder = tmp_path_factory.mktemp("small")
    model = transformers.AutoModelForCausalLM.from_config(tiny.text_config("llama", head_dim=32))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(small, tmp_path_factory):
    with serving(small, tmp_path_factory.mktemp("vllm") / "log", *EXACT) as server:
        yield server


@pytest.fixture
def smol(tmp_path):
    with serving(tiny.SMOL, tmp_path / "log", *EXACT) as server:
        yield server


@pytest.fixture
def config(tmp_path):
    (tmp_path / "mark.py").write_text(
        "def vowels(completions, **_):\n"
        "    return [sum(map(str(c).count, 'aeiou')) / 10 for c in completions]\n"
    )

    def make(server, recipe="qa", **settings):
        base = {"vllm.urls": server.url, "context.max_tokens": 512, "eval.episodes": 0}
        base |= {"model.name": server.model, "train.entropy_bonus": 0.01, "vllm.retry_seconds": 0}
        base |= {"train.steps": 3, "train.learning_rate": 1e-3, "rollout.temperature": 0.7}
        base |= {"rollout.group_size": 4, "rollout.groups_per_step": 1}
        if recipe != "dispatch-mini":
            base |= {"env.reward": f"{tmp_path}/mark.py:vowels", "rollout.max_new_tokens": 8}
        return load_config(recipe, base | {k.replace("__", "."): v for k, v in settings.items()})

    return make


def spans(run):
    return [span for e in EpisodeStore.of_run(run) for s in e.sessions for span in s.spans]


def exact_metrics(run):
    metrics = lines(run / "metrics.jsonl")
    print(run.name, [f"{line['max_logprob_gap']:.1e}" for line in metrics])
    assert all(line["max_logprob_gap"] < 1e-3 and line["grad_norm"] > 0 for line in metrics)
    return metrics


def test_three_steps_match_the_trainer_through_a_restart(smol, config, tmp_path):
    class Restarts(Progress):
        def step(self, metrics, episodes, decode):
            if metrics["step"] == 1:
                threading.Timer(2, lambda: (smol.kill(), smol.start())).start()

    first = smol.process.pid
    train(
        config(smol, rollout__min_new_tokens=3, vllm__retry_seconds=600),
        tmp_path / "restart",
        progress=Restarts(),
    )
    assert smol.process.pid != first
    assert len(exact_metrics(tmp_path / "restart")) == 3
    drawn = [span.sampling for span in spans(tmp_path / "restart") if span.sampling]
    assert {how.version for how in drawn} == {0, 1, 2}
    assert {bool(how.barred) for how in drawn} == {True, False}
    assert smol.models() == [tiny.SMOL]

    # The updates were large enough to show, had the server gone on with its first weights.
    *_, last = EpisodeStore.of_run(tmp_path / "restart")
    base = tiny.load_policy(tiny.ModelConfig(), training=False)
    stale = tiny.plain_logprobs(base, last.sessions[0])[0]
    assert (stale - tiny.recorded_logprobs(last.sessions[0])).abs().max() > 0.05


def test_rolltree_starts_and_ends_a_server_of_its_own(small, config, tmp_path, monkeypatch):
    for name in ("VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_OMP_THREADS_BIND", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, ENVIRONMENT[name])
    nobody = SimpleNamespace(url=[], model=str(small))
    train(config(nobody, vllm__colocate=PYTHON.parents[1], model__lora_rank=4), tmp_path / "own")
    assert len(exact_metrics(tmp_path / "own")) == 3
    children = psutil.Process().children(recursive=True)
    assert not any("--max-lora-rank" in child.cmdline() for child in children)


def test_restricted_turns_match_the_trainer(server, config, tmp_path):
    settings = dict(rollout__temperature=2, rollout__max_turns=3, eval__episodes=1)
    summary = train(config(server, "dispatch-mini", **settings), tmp_path / "restricted")
    exact_metrics(tmp_path / "restricted")
    found = spans(tmp_path / "restricted")
    assert all(span.sampling.allowed for span in found if span.sampling)
    assert any(span.origin is Origin.FORCED for span in found)
    assert summary["after"]["episodes"] == 1


def test_structured_turns_match_the_trainer(server, config, tmp_path):
    settings = dict(env__function=structured_agent, env__reward=None, rollout__max_new_tokens=60)
    train(config(server, "agent", **settings), tmp_path / "structured")
    metrics = exact_metrics(tmp_path / "structured")
    assert all(line["finish_reasons"] == {"terminated": 4} for line in metrics)


def test_sampling_ahead_and_evaluating_the_adapter(server, config, tmp_path):
    train(config(server, vllm__ahead=1), tmp_path / "run")
    metrics = lines(tmp_path / "run" / "metrics.jsonl")
    assert [line["staleness"] for line in metrics] == [0, 1, 1]
    assert [line["max_logprob_gap"] < 1e-3 for line in metrics] == [True, False, False]
    trained = dict(model__name=str(tmp_path / "run" / "model"))
    evaluate(config(server, **trained), tmp_path / "there", episodes=2)
    evaluate(config(server, **trained, vllm__urls=[]), tmp_path / "here", episodes=2)
    there, here = ([s.tokens for s in spans(tmp_path / name)] for name in ("there", "here"))
    assert there == here


def test_two_ranks_under_fsdp_share_the_server(server, config, tmp_path):
    run = config(server, train__parallel="fsdp", rollout__groups_per_step=3)
    (tmp_path / "run.toml").write_text(run.to_toml())
    command = ("-m", "rolltree", "train", tmp_path / "run.toml", "--out", tmp_path / "ranks")
    launching.succeed(launching.torchrun(*command))
    assert [line["episodes"] for line in exact_metrics(tmp_path / "ranks")] == [12] * 3


def test_a_wrong_tokenizer_or_model_is_found(server, config, tmp_path):
    with pytest.raises(InputError, match="another tokenizer"):
        train(config(server, model__name=tiny.SMOL), tmp_path / "run")
    model = transformers.AutoModelForCausalLM.from_pretrained(server.model)
    model.model.layers[1].mlp.down_proj.weight.data.zero_()
    model.save_pretrained(tmp_path / "other")
    tiny.tokenizer().save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="serves another model"):
        train(config(server, model__name=str(tmp_path / "other")), tmp_path / "run")


def test_a_wrong_mode_is_found(small, config, tmp_path):
    with (
        serving(small, tmp_path / "log") as server,
        pytest.raises(InputError, match="--logprobs-mode processed_logprobs"),
    ):
        train(config(server), tmp_path / "run")


def test_images_match_the_trainer(config, tmp_path):
    tiny.picture(0).pixels().save(tmp_path / "0.png")
    data = write_lines(tmp_path / "tasks.jsonl", [{"question": "What is it?", "image": "0.png"}])
    tiny.VISION["idefics3"](tmp_path / "model", head_dim=32)
    with serving(tmp_path / "model", tmp_path / "log", *EXACT, "--enable-scale-out") as server:
        train(config(server, "vqa", env__data=str(data)), tmp_path / "images")
    exact_metrics(tmp_path / "images")
    assert any(span.image for span in spans(tmp_path / "images"))
