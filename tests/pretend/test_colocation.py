"""`vllm.colocate` against a mock that has its share of the GPU, and refuses what vLLM refuses."""

import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from commands import lines
from mock_server import answering
from mock_vllm import MockVllm

from rolltree import InputError, Progress, RunError, load_config, train
from rolltree.training import colocation

pytestmark = pytest.mark.device("cuda")


class SleepingVllm:
    def __init__(self, gpu, words, variables):
        self.gpu, self.variables, self.calls = gpu, variables, []
        self.options = dict(zip(words, [*words[1:], None], strict=True))
        assert "expandable_segments:True" not in variables.get("PYTORCH_CUDA_ALLOC_CONF", "")
        assert int(self.options["--max-lora-rank"]) in (1, 8, 16, 32, 64, 128, 256, 320, 512)
        raw = self.options.get("--logprobs-mode") != "processed_logprobs"
        longest = int(self.options["--max-model-len"])
        self.server = MockVllm(self.options["--model"], raw=raw, longest=longest)
        self.share = int(float(self.options["--gpu-memory-utilization"]) * gpu.total)
        self.asleep, self.beside = True, []
        self("/wake_up", None, {})

    def __call__(self, path, body, headers):
        if path == "/health":
            return 200, ""
        if path.startswith(("/sleep", "/wake_up")):
            if self.variables.get("VLLM_SERVER_DEV_MODE") != "1":
                return 404, {"detail": "Not Found"}
            sleeps = path.startswith("/sleep")
            if "--enable-sleep-mode" not in self.options or path.endswith("level=2"):
                return 400, {"error": "it would not wake up with its weights"}
            self.calls.append(path)
            self.beside.append(self.gpu.used - self.share * sleeps)
            self.gpu.take(0 if sleeps == self.asleep else -self.share if sleeps else self.share)
            self.asleep = sleeps
            return 200, ""
        if self.asleep and path in ("/v1/completions", "/v1/load_lora_adapter"):
            return 400, {"error": "its memory is not mapped"}
        if "lora" in path and self.variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") != "1":
            return 404, {"detail": "Not Found"}
        return self.server(path, body, headers)


@pytest.fixture
def started(gpu, monkeypatch):
    started = SimpleNamespace(stack=ExitStack())

    def start(words, *, env, **options):
        started.server = server = SleepingVllm(gpu, [*map(str, words)], env)
        started.stack.enter_context(answering(server, int(server.options["--port"])))
        started.process = subprocess.Popen(["sh", "-c", "echo OSError: lost; sleep 300"], **options)
        return started.process

    fake = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    monkeypatch.setattr(colocation, "subprocess", fake)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    with started.stack:
        yield started
    if hasattr(started, "server"):
        gpu.take(0 if started.server.asleep else -started.server.share)


@pytest.fixture
def run(model_folder, tmp_path):
    def run(progress=None, **more):
        settings = {"model.name": model_folder(), "model.compute_dtype": "float32"}
        settings |= {"vllm.colocate": True, "model.lora_rank": 4, "eval.episodes": 1}
        settings |= {"train.steps": 2, "train.learning_rate": 0.01, "train.kl": 0.1}
        settings |= {"rollout.group_size": 2, "rollout.groups_per_step": 1}
        settings |= {"rollout.max_new_tokens": 3, "eval.temperature": 1}
        settings |= {"group_reward.name": lambda group: [*range(len(group))]}
        settings |= {key.replace("__", "."): value for key, value in more.items()}
        train(load_config("qa", settings), tmp_path / "run", progress=progress)
        return lines(tmp_path / "run" / "metrics.jsonl")

    return run


def test_each_side_gives_up_its_memory_while_the_other_works(gpu, started, run):
    beside_trainer, before = [], gpu.used

    class Watches(Progress):
        def step(self, *_):
            beside_trainer.append((started.server.asleep, gpu.used))

    assert all(line["max_logprob_gap"] < 1e-4 < line["grad_norm"] for line in run(Watches()))
    server = started.server
    assert server.calls == ["/wake_up", "/sleep?level=1"] * 3 + ["/wake_up"]
    (asleep, training), _ = beside_trainer
    weights = sum(w.nbytes for w in server.server.base().parameters())
    assert asleep
    assert training - before > weights
    assert server.beside[4] <= training - weights
    assert (server.options["--host"], server.variables["CUDA_VISIBLE_DEVICES"]) == (
        "127.0.0.1",
        "5",
    )
    assert started.process.poll() is not None


def test_a_server_that_dies_stops_the_run_at_once_with_its_cause(started, run, tmp_path):
    class Kills(Progress):
        def step(self, *_):
            started.stack.close()
            started.process.kill()

    with pytest.raises(RunError, match="vLLM died of signal 9: OSError: lost"):
        run(Kills(), vllm__retry_seconds=10_000)
    assert (tmp_path / "run/checkpoints/step-00000001").is_dir()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exited with status 1: .*No module named 'vllm'"),
        ({"vllm.colocate": "nowhere"}, "nowhere is no Python"),
        ({"vllm.urls": "http://127.0.0.1:1"}, "does not work with vllm.urls"),
        ({"vllm.ahead": 1}, "vllm.ahead"),
        ({"model.quantize": "nf4"}, "does not work with model.quantize"),
    ],
)
def test_what_cannot_work_is_refused_by_name(gpu, run, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)
    assert not (tmp_path / "run").exists()
