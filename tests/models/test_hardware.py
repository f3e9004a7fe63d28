"""bfloat16, and the paths that a GPU takes, as far as a CPU can run them."""

import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from commands import untimed
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig

from rolltree import InputError, Learner, RunError, load_config, train
from rolltree.algorithms import TrainingSample, ppo_loss, sft_loss
from rolltree.config.train import TrainConfig
from rolltree.engines import cache as kv
from rolltree.engines import local, runners
from rolltree.engines.local import LocalEngine
from rolltree.engines.protocol import Request
from rolltree.engines.turn import Generation
from rolltree.models import cpu, hardware, kernels, loading, packed
from rolltree.models import policy as policies
from rolltree.models.config import ModelConfig
from rolltree.training.trainer import Trainer

HALF, FULL = torch.bfloat16, torch.float32
CONTEXT = [tiny.prompt(*range(20, 60))]


def sessions_of(policy, count=4, tokens=12, context=CONTEXT):
    requests = [Request(f"{i:03}", context, i, 1.0, tokens, tokens) for i in range(count)]
    return tiny.generate(LocalEngine(policy), requests)


@pytest.mark.parametrize(
    ("fast", "settings", "weights", "products", "hint"),
    [
        (True, {}, FULL, FULL, True),
        (False, {}, FULL, FULL, False),
        (True, dict(compute_dtype="bfloat16"), HALF, HALF, False),
        (True, dict(compute_dtype="float32"), FULL, FULL, False),
        (True, dict(compute_dtype="bfloat16", lora_rank=0), FULL, HALF, False),
        (False, dict(compute_dtype="bfloat16", dtype="float32"), FULL, HALF, False),
        (False, dict(dtype="bfloat16"), HALF, HALF, False),
    ],
)
def test_the_choice_of_dtypes_on_a_cpu(
    monkeypatch, caplog, model_folder, fast, settings, weights, products, hint
):
    for module in (hardware, loading):
        monkeypatch.setattr(module, "fast_bfloat16", lambda _: fast)
    caplog.set_level(logging.INFO)
    config = ModelConfig(name=str(model_folder()), device="cpu", **settings)
    assert hardware.choose_hardware(config)[1:] == (weights, products)
    assert not caplog.text  # It waits for the weights, so that a refusal stays one line.
    loading.load_policy(config)
    assert ("compute_dtype=bfloat16" in caplog.text) == hint


@pytest.mark.parametrize("fast", [True, False])
def test_a_model_published_in_bfloat16_is_computed_in_it_where_that_is_faster(
    monkeypatch, tmp_path, fast
):
    monkeypatch.setattr(hardware, "fast_bfloat16", lambda _: fast)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tiny.save_model("llama", base, dtype=HALF)
    trained = tiny.load(base)
    trained.save_weights(adapter, None)
    config = ModelConfig(name=str(adapter), device="cpu")
    served = loading.load_policy(config, training=False)
    assert served.compute_dtype == (HALF if fast else FULL)
    assert hardware.choose_hardware(config.model_copy(update={"lora_rank": 0}), HALF)[2] == FULL
    assert ("FBGEMM" in str(LocalEngine(served).optimizations)) == (cpu.has_fbgemm() and not fast)
    for session in () if fast else sessions_of(served, 2):
        expected = tiny.plain_logprobs(trained, session)[0].tolist()
        assert tiny.recorded_logprobs(session).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("features", "fast"),
    [
        ("avx2 sse4a", False),
        ("avx512_bf16 sse4a", True),
        ("avx512_bf16", False),
        ("amx_bf16", True),
    ],
)
def test_which_cpus_are_faster_in_bfloat16(monkeypatch, features, fast):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True)
    )
    assert hardware.fast_bfloat16(torch.device("cpu")) == fast


def test_float32_products_of_bfloat16_weights_are_refused():
    with pytest.raises(InputError, match=r"model\.compute_dtype"):
        hardware.choose_hardware(ModelConfig(dtype="bfloat16", compute_dtype="float32"))


def test_under_torchrun_any_gpu_is_the_ranks_own(monkeypatch):
    def chosen(*names):
        return [str(hardware.for_this_rank(torch.device(name))) for name in names]

    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert chosen("cuda:1") == ["cuda:1"]
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert chosen("cuda", "cuda:0", "cpu") == ["cuda:3", "cuda:3", "cpu"]
    monkeypatch.setattr(torch, "zeros", lambda _, device: SimpleNamespace(device=device))
    monkeypatch.setattr(hardware, "fast_bfloat16", lambda _: True)
    assert hardware.choose_hardware(ModelConfig(device="cuda:0")) == (
        torch.device("cuda:3"),
        HALF,
        HALF,
    )


def flat_gradient(policy):
    return torch.cat([gradient.flatten() for gradient in tiny.gradients(policy).values()])


def plain_results(policy, sessions, dtype):
    """Log-probabilities and their gradient, from transformers' own forward pass."""
    with torch.autocast("cpu", HALF, enabled=dtype == HALF):
        hook = policy.network.register_forward_hook(
            lambda _, __, output: replace(output, logits=output.logits.float())
        )
        logprobs = torch.cat([tiny.plain_logprobs(policy, session)[0] for session in sessions])
        hook.remove()
    (-logprobs.mean()).backward()
    return logprobs.detach(), flat_gradient(policy)


def assert_rounds_like_transformers(folder, **settings):
    """Our errors in bfloat16 are limited by those of transformers under autocast on this CPU."""
    half = tiny.load(folder, compute_dtype="bfloat16", **settings)
    full = tiny.load(folder, **settings)
    full.network.load_state_dict(half.network.state_dict())
    contexts = [CONTEXT]
    if half.vision:
        image = tiny.picture(0)
        shown = tiny.Span(tiny.Origin.IMAGE, half.chat.images.tokens(image), image=image)
        # On either side, one token can have most of the error, so one prompt is too few.
        contexts = [[*CONTEXT, shown, tiny.prompt(last)] for last in (81, 82, 83)]
    sessions = [session for context in contexts for session in sessions_of(half, context=context)]
    exact, exact_gradient = plain_results(full, sessions, FULL)
    theirs, their_gradient = plain_results(full, sessions, HALF)
    trainer = Trainer(half, TrainConfig(micro_batch_tokens=48))
    episodes = [tiny.episode(0, session.spans) for session in sessions]
    trainer.forward_backward([TrainingSample(episode) for episode in episodes], sft_loss)
    gradient = flat_gradient(half)
    recorded = torch.cat([tiny.recorded_logprobs(session) for session in sessions])
    scored = torch.tensor(np.concatenate(trainer.logprobs(episodes)))
    assert {weight.dtype for weight in half.trainable().values()} == {FULL}
    for ours in (recorded, scored):
        assert 1e-5 < (ours - exact).abs().mean() < 2 * (theirs - exact).abs().mean()
    assert (gradient - exact_gradient).norm() < 3 * (their_gradient - exact_gradient).norm()


@pytest.mark.parametrize(
    ("name", "lora_rank"),
    [
        *((name, 4) for name in (*tiny.ON_TREE, *tiny.ROW_BY_ROW, *tiny.VISION, "qwen3_moe")),
        *((name, 0) for name in (*tiny.ON_TREE[:6], *tiny.ROW_BY_ROW, "lfm2", "qwen3_moe")),
        *((name, 0) for name in ("idefics3", "qwen2_5_vl", "qwen3_5")),
    ],
)
def test_bfloat16_is_float32_but_for_rounding(model_folder, name, lora_rank, tmp_path, caplog):
    folder = shutil.copytree(model_folder(name), tmp_path / name)
    # A token that rounding sends to another expert outweighs all other errors, so each gets all.
    text = (config := AutoConfig.from_pretrained(folder)).get_text_config()
    if experts := getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None):
        text.top_k_experts = text.num_experts_per_tok = experts
    config.save_pretrained(folder)
    assert_rounds_like_transformers(folder, lora_rank=lora_rank)
    assert ("row by row" in caplog.text) == (name in tiny.ROW_BY_ROW)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("large", [False, True])
def test_bfloat16_without_onednn_as_on_a_gpu(model_folder, monkeypatch, lora_rank, large):
    monkeypatch.setattr(cpu, "has_onednn", cache(lambda dtype: False))
    monkeypatch.setattr(packed, "_MOST_PACKED_PARAMETERS", 0 if large else 10**9)
    assert_rounds_like_transformers(model_folder("qwen2"), lora_rank=lora_rank)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_products_are_in_bfloat16_and_residuals_and_norms_in_float32(model_folder, lora_rank):
    policy, seen = tiny.load(model_folder(), compute_dtype="bfloat16", lora_rank=lora_rank), {}
    policy.attention_options = {}  # Or the layer would be replaced whole.
    layer = policy.decoder.layers[1]
    for name, module in dict(residual=layer, norm=layer.input_layernorm, mlp=layer.mlp).items():
        module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out.dtype}))
    Trainer(policy, TrainConfig()).logprobs([tiny.episode(0, [*CONTEXT, tiny.sampled(30)])])
    assert seen == {"residual": FULL, "norm": FULL, "mlp": HALF}


def test_rounding_is_not_clipped_and_a_run_resumes_in_bfloat16(model_folder, tmp_path, monkeypatch):
    def rounded(turn, drawn, drafts, accept=Generation.accept):
        """On some CPUs, sampling and training round alike."""
        accept(turn, [(token, round(logprob, 2)) for token, logprob in drawn], drafts)

    monkeypatch.setattr(Generation, "accept", rounded)
    settings = {"model.name": model_folder(), "model.compute_dtype": "bfloat16", "eval.episodes": 2}
    settings |= {"deterministic": True, "train.steps": 2, "eval.baselines": []}
    for name, clip in (("tight", 1e-6), ("loose", 0.9)):
        clips = {"train.clip_low": clip, "train.clip_high": clip}
        train(load_config("dispatch-mini", settings | clips | {"train.steps": 1}), tmp_path / name)
        train(load_config("dispatch-mini", settings | clips), tmp_path / name, resume=True)
    assert all(line["logprob_gap"] > 1e-5 for line in untimed(tmp_path / "tight"))
    tight, loose = (
        load_file(tmp_path / n / "model/adapter_model.safetensors") for n in ("tight", "loose")
    )
    assert all(tight[n].dtype == FULL and torch.equal(tight[n], loose[n]) for n in loose)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mistral", "gemma2"])
def test_whole_layers_are_replaced_where_they_are_llamas(model_folder, name):
    engine = LocalEngine(tiny.load(model_folder(name)))
    whole = [f for f in engine._forwards().values() if isinstance(f, packed.WholeLayer)]
    assert len(whole) == (0 if name == "gemma2" else 2)


def test_a_layer_that_differs_from_llamas_is_not_replaced(model_folder):
    policy = tiny.load(model_folder())
    policy.decoder.layers[0].self_attn.register_forward_hook(lambda _, __, out: (2 * out[0], None))
    for session in sessions_of(policy):
        expected = tiny.plain_logprobs(policy, session)[0].tolist()
        assert tiny.recorded_logprobs(session).tolist() == pytest.approx(expected, abs=1e-3)


class CountsWaits(TorchFunctionMode):
    """On a GPU, each of these calls waits for the device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = ("tolist", "item", "__bool__", "__int__", "__float__", "numpy", "nonzero", "cpu")
        self.count += getattr(function, "__name__", "") in waits
        return function(*args, **kwargs or {})


def test_decoding_as_on_a_gpu_sends_only_new_slots_and_waits_once(model_folder, monkeypatch):
    policy, sent = tiny.load(model_folder("mistral")), []
    monkeypatch.setattr(runners, "_MOST_CPU_COPIES", 10**9)
    engine, context = LocalEngine(policy), [tiny.prompt(*(20 + i % 97 for i in range(900)))]
    turns = [local.Generation(Request(f"{i}", context, i, 1.0, 9, 9), policy, 0) for i in range(8)]
    for _ in range(2):
        engine._forward(turns)

    def watched(values, device):
        sent.append(np.size(values))
        return hardware.to_device(values, device)

    for module in (kv, kernels, policies):
        monkeypatch.setattr(module, "to_device", watched)
    with CountsWaits() as waits:
        engine._forward(turns)
    assert (waits.count, sum(sent) < 200) == (1, True)
    for turn in turns:
        session = tiny.Session((*context, *turn.spans()))
        expected = tiny.plain_logprobs(policy, session)[0].tolist()
        assert tiny.recorded_logprobs(session).tolist() == pytest.approx(expected, abs=1e-3)


def test_batches_and_the_cache_grow_with_a_gpus_memory(model_folder, monkeypatch):
    def sizes(spare):
        monkeypatch.setattr(policies, "spare_bytes", lambda _: spare)
        engine = LocalEngine(policy := tiny.load(model_folder()))
        engine.generate_now(Request("a", CONTEXT, 0, 1.0, 2))
        return policy.batch_tokens, engine.runner.index.capacity

    # A token has 2 layers of keys and values, each 2 heads of 8 floats: 256 bytes.
    assert sizes(None) == (1024, 2**31 // 256)
    assert sizes(2**22) == (256, 2**21 // 256)
    assert sizes(2**26) == (5888, 2**25 // 256)
    assert sizes(2**36)[0] == 16_384


@pytest.mark.parametrize(
    ("call", "key"),
    [
        ("sample", "rollout.cache_mb"),
        ("train", "Not even 32 tokens at a time fit. `rolltree plan`"),
        ("step", "model.lora_rank"),
    ],
)
def test_out_of_memory_names_the_key_to_lower(model_folder, monkeypatch, call, key):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    learner = Learner(load_config("qa", {"model.name": model_folder()}))
    batch = [TrainingSample(episode) for episode in learner.sample(["a"], max_new_tokens=2)[0]]
    learner.forward_backward(batch, ppo_loss)
    monkeypatch.setattr(policies.Policy, "hidden", fail)
    monkeypatch.setattr(torch.optim.AdamW, "step", fail)
    monkeypatch.setattr(learner._trainer.optimizer, "step", fail)
    calls = {"sample": partial(learner.sample, ["a"]), "step": learner.optim_step}
    with pytest.raises(RunError, match=f"out of memory.*{key}"):
        calls.get(call, partial(learner.forward_backward, batch, ppo_loss))()


@pytest.mark.heavy
def test_the_gpu_benchmark_runs_tiny_and_offline():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, script, "--tiny"], capture_output=True, text=True, env=offline
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    assert [result.get("passed") for result in results[:6]] == [True] * 6
    assert results[0]["gradient"] < 1e-4 < results[1]["gradient"]
    assert all(result["step_seconds"] > 0 for result in results if "time" in result["job"])
    assert len(results) == 12 + bool(importlib.util.find_spec("trl"))
