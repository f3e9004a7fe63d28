"""A GPU's branches give the results of plain transformers on a CPU."""

import gc
import shutil

import numpy as np
import pytest
import tiny
import torch
from commands import lines, slow, untimed, write_lines
from exactness import Talk, sample
from transformers import AutoConfig

from rolltree import InputError, Learner, RunError, load_config, train
from rolltree.algorithms import TrainingSample, ppo_loss, sft_loss
from rolltree.config.train import TrainConfig
from rolltree.engines.local import LocalEngine
from rolltree.engines.protocol import Request
from rolltree.models import kernels
from rolltree.models.config import ModelConfig
from rolltree.models.loading import load_policy
from rolltree.training.trainer import Trainer

cuda, mps = pytest.mark.device("cuda"), pytest.mark.device("mps")
# The mean error of a log-probability, and the error of the gradient over its norm.
LIMITS = {torch.float32: (1e-5, 1e-4), torch.float16: (4e-3, 0.02), torch.bfloat16: (0.04, 0.15)}
OTHERS = [*tiny.ON_TREE[1:], *tiny.ROW_BY_ROW, *tiny.VISION]
OTHERS += ["qwen3_moe", "glm4_moe", "deepseek_v3", "smollm3"]


def twins(folder, **settings):
    """The policy on the GPU, and one with its trained weights in float32 on the CPU."""
    policy = load_policy(ModelConfig(name=str(folder), **settings))
    plain = tiny.load(folder, **settings | {"compute_dtype": "float32"})
    with torch.no_grad():
        for name, weight in policy.trainable().items():
            weight.copy_(plain.trainable()[name])
    assert policy.device.type != "cpu"
    return policy, plain


def flat_gradient(policy):
    return torch.cat([grad.cpu().flatten() for grad in tiny.gradients(policy).values()])


def assert_like_plain(policy, plain, sessions, budgets, weight=1e-4):
    rows = [TrainingSample(tiny.episode(0, s.spans), weight=weight) for s in sessions]
    expected = torch.cat([tiny.plain_logprobs(plain, session)[0] for session in sessions])
    (-weight * expected.sum()).backward()
    gradient, (most_gap, most_error) = flat_gradient(plain), LIMITS[policy.compute_dtype]
    for budget in budgets:
        trainer = Trainer(policy, TrainConfig(micro_batch_tokens=budget))
        scored = np.concatenate(trainer.logprobs([row.episode for row in rows]))
        assert (torch.tensor(scored) - expected).abs().mean() < most_gap
        trainer.forward_backward(rows, sft_loss)
        assert (flat_gradient(policy) - gradient).norm() < most_error * gradient.norm()
    return expected.detach()


def assert_samples_like_plain(policy, plain, sessions, budgets):
    expected = assert_like_plain(policy, plain, sessions, budgets)
    recorded = torch.cat([tiny.recorded_logprobs(session) for session in sessions])
    assert (recorded - expected).abs().mean() < LIMITS[policy.compute_dtype][0]


def forked(prefix, *tails):
    ids = iter(np.random.default_rng(0).integers(20, 300, prefix + sum(tails)).tolist())
    prompt, *replies = ([next(ids) for _ in range(n)] for n in (prefix, *tails))
    return [tiny.Session((tiny.prompt(*prompt), tiny.sampled(*reply))) for reply in replies]


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=slow) for name in OTHERS)])
def test_each_family_with_the_defaults(gpu, model_folder, tmp_path, name):
    folder = shutil.copytree(model_folder(name), tmp_path / name)
    # A token that rounding sends to another expert outweighs all other errors, so each gets all.
    text = (config := AutoConfig.from_pretrained(folder)).get_text_config()
    counts = ("num_experts", "num_local_experts", "n_routed_experts")
    if experts := next(filter(None, (getattr(text, key, 0) for key in counts)), 0):
        text.top_k_experts = text.num_experts_per_tok = experts
    config.save_pretrained(folder)
    policy, plain = twins(folder)
    assert policy.on_tree == (name not in tiny.ROW_BY_ROW)
    assert policy.flash == (gpu.shown.type == "cuda") or not policy.on_tree
    sessions = sample(policy, lambda: Talk(name in tiny.VISION), size=2, seeds=(1,), turn=12)
    assert_samples_like_plain(policy, plain, sessions, budgets=[48])


@cuda
@pytest.mark.parametrize(
    ("major", "settings", "dtype"),
    [
        (7, {}, torch.float16),
        (8, dict(quantize="nf4"), torch.bfloat16),
        pytest.param(7, dict(quantize="nf4"), torch.float16, marks=slow),
        pytest.param(8, dict(compute_dtype="float16", lora_rank=0), torch.float16, marks=slow),
        pytest.param(8, dict(lora_rank=0), torch.float32, marks=slow),
    ],
)
def test_each_precision(gpu, model_folder, major, settings, dtype):
    gpu.become(major=major)
    policy, plain = twins(model_folder("qwen3"), **settings)
    assert (policy.compute_dtype, policy.flash) == (dtype, major > 7)
    sessions = sample(policy, Talk, size=2, seeds=(1,), turn=12)
    assert_samples_like_plain(policy, plain, sessions, budgets=[None])


@cuda
def test_float16_keeps_tiny_gradients_and_survives_huge_ones(gpu, model_folder):
    gpu.become(major=7)
    policy, plain = twins(model_folder())
    assert_like_plain(policy, plain, sessions := forked(20, 9, 9), [None], weight=1e-9)
    trainer = Trainer(policy, TrainConfig())
    rows = [TrainingSample(tiny.episode(0, session.spans)) for session in sessions]
    trainer.forward_backward(rows, sft_loss)
    usual = flat_gradient(policy)
    trainer.forward_backward(rows, sft_loss)
    trainer.forward_backward(rows, lambda inputs: 1e4 * sft_loss(inputs)[0])
    assert (flat_gradient(policy) / (1 + 1e4) - usual).norm() < 0.02 * usual.norm()


@cuda
def test_a_model_that_overflows_float16_does_not_get_it(gpu, model_folder, tmp_path):
    gpu.become(major=7)
    assert load_policy(ModelConfig(name=str(model_folder("gemma2")))).compute_dtype == torch.float32
    model = tiny.load(model_folder(), lora_rank=0).model
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(shutil.copytree(model_folder(), tmp_path, dirs_exist_ok=True))
    with pytest.raises(InputError, match="overflows in float16"):
        load_policy(ModelConfig(name=str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "lora_rank"),
    [
        ("llama", 4),
        *(pytest.param(name, 0, marks=slow) for name in ("gemma2", "qwen3_next", "bloom")),
    ],
)
def test_a_row_that_is_cut_along_its_length_has_the_exact_gradient(
    gpu, model_folder, name, lora_rank
):
    policy, plain = twins(model_folder(name), compute_dtype="float32", lora_rank=lora_rank)
    assert_like_plain(policy, plain, forked(101, 70, 5, 5), budgets=[32])


@slow
@cuda
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_cut_spares_images_and_their_gradient(gpu, model_folder, name):
    policy, plain = twins(model_folder(name), compute_dtype="float32", train_vision=True)
    sessions = sample(policy, lambda: Talk(images=True), size=1, seeds=(1,), turn=12)
    assert_samples_like_plain(policy, plain, sessions, budgets=[25])


def test_a_long_branch_after_a_prefix_of_odd_length(gpu, model_folder):
    policy, plain = twins(model_folder(), compute_dtype="float32")
    assert_like_plain(policy, plain, forked(101, 604, 605), budgets=[None])


def test_many_turns_on_one_long_prompt(gpu, model_folder):
    policy, plain = twins(model_folder())
    context = forked(1200, 1)[0].spans[:1]
    requests = [Request(f"{i}", context, i, 1.0, 4, 4) for i in range(12)]
    sessions = tiny.generate(LocalEngine(policy), requests)
    assert_samples_like_plain(policy, plain, sessions, budgets=[None])


@mps
@pytest.mark.parametrize("prompt", [5, 1200])
def test_decoding_has_few_shapes(gpu, model_folder, monkeypatch, prompt):
    policy, shapes = twins(model_folder())[0], set()

    def watched(query, key, *rest, attend=kernels.scaled_dot_product_attention, **options):
        shapes.add((query.shape, key.shape))
        return attend(query, key, *rest, **options)

    engine, context = LocalEngine(policy), forked(prompt, 1)[0].spans[:1]
    engine.generate_now(Request("first", context, 0, 1.0, 1))
    monkeypatch.setattr(kernels, "scaled_dot_product_attention", watched)
    tiny.generate(engine, [Request(f"{i}", context, i, 1.0, 40, 40) for i in range(12)])
    assert 0 < len(shapes) < 8


def test_a_fault_of_the_kernel_for_decoding_is_found_on_loading(gpu, model_folder, monkeypatch):
    monkeypatch.setattr(kernels.Padded, "__call__", lambda _, query, *__: query)
    policy = load_policy(ModelConfig(name=str(model_folder()), compute_dtype="float32"))
    assert "decoding" in policy.tree_unsupported_reason


def test_an_update_that_runs_out_of_memory_goes_on_with_the_same_gradient(
    gpu, model_folder, caplog
):
    policy = twins(model_folder(), compute_dtype="float32")[0]
    trainer = Trainer(policy, TrainConfig(micro_batch_tokens=1024))
    rows = [TrainingSample(tiny.episode(0, s.spans)) for s in forked(30, *[50] * 12)]
    gc.collect()
    gpu.reset()
    trainer.forward_backward(rows, sft_loss)
    expected, before = flat_gradient(policy), gpu.used
    needed = gpu.peak - before

    gpu.become(gigabytes=needed / 100 / 1e9)
    with pytest.raises(RunError, match="out of memory") as caught:
        trainer.forward_backward(rows, sft_loss)
    gc.collect()
    assert gpu.used - before < needed / 100, f"{caught.value} holds memory"

    gpu.become()
    trainer.forward_backward(rows, sft_loss)
    gpu.become(gigabytes=needed / 2 / 1e9)
    trainer.forward_backward(rows, sft_loss)
    assert (flat_gradient(policy) - 2 * expected).norm() < 1e-5 * expected.norm()
    trainer.forward_backward(rows, sft_loss)
    assert caplog.text.count("ran out of memory") == 1


def test_sampling_that_runs_out_of_memory_goes_on_with_the_same_tokens(gpu, model_folder, caplog):
    policy = twins(model_folder(), compute_dtype="float32")[0]
    contexts = [[tiny.prompt(*range(20 + i, 120 + i))] for i in range(8)]
    requests = [Request(f"{i}", context, i, 1.0, 5, 5) for i, context in enumerate(contexts)]
    expected = [s.token_ids for s in tiny.generate(LocalEngine(policy, cache_mb=1), requests)]
    gc.collect()
    gpu.become(gigabytes=(gpu.peak - gpu.used) / 2 / 1e9)
    policy.batch_tokens = 1024
    assert [
        s.token_ids for s in tiny.generate(LocalEngine(policy, cache_mb=1), requests)
    ] == expected
    assert "ran out of memory" in caplog.text


@slow
@cuda
@pytest.mark.parametrize("major", [7, 8])
def test_the_gap_between_sampling_and_training_does_not_grow(gpu, model_folder, major):
    gpu.become(major=major)
    gaps = []
    with Learner(load_config("qa", {"model.name": model_folder()})) as learner:
        for _ in range(11):
            (episodes,) = learner.sample(["the cat"], 32, max_new_tokens=4)
            batch = [TrainingSample(e, (-1) ** i) for i, e in enumerate(episodes)]
            gaps.append(learner.forward_backward(batch, ppo_loss)["logprob_gap"])
            learner.optim_step(1e-4)
        now, then = (np.concatenate(learner.logprobs(episodes, reference=x)) for x in (False, True))
    print(f"the gap went from {gaps[0]:.1e} to {gaps[-1]:.1e}")
    assert gaps[-1] < max(2 * gaps[0], 1e-4) < np.abs(now - then).mean() / 3


@slow
@pytest.mark.parametrize("algorithm", ["grpo", "sft", "dpo"])
def test_a_deterministic_run_resumes_bit_for_bit(gpu, model_folder, tmp_path, algorithm):
    settings = {"model.name": model_folder(), "train.algorithm": algorithm, "deterministic": True}
    settings |= {"eval.episodes": 2, "rollout.max_new_tokens": 4, "train.steps": 2}
    modes = set()

    def length(completions, **_):
        modes.add(torch.are_deterministic_algorithms_enabled())
        return [len(str(completion)) for completion in completions]

    settings["env.reward"] = length
    if algorithm == "grpo":
        settings |= {"rollout.groups_per_step": 2, "rollout.group_size": 3, "train.kl": 0.1}
    else:
        keys = ("chosen", "rejected") if algorithm == "dpo" else ("completion",)
        rows = [{"prompt": word, **{key: key + word for key in keys}} for word in "abcd"]
        settings |= {"train.data": write_lines(tmp_path / "a.jsonl", rows), "train.batch_size": 2}
    train(load_config("qa", settings), tmp_path / "whole")
    train(load_config("qa", settings | {"train.steps": 1}), tmp_path / "parts")
    gpu.become(gigabytes=0.01)
    train(load_config("qa", settings), tmp_path / "parts", resume=True)
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")
    assert all(line["grad_norm"] > 0 for line in lines(tmp_path / "whole/metrics.jsonl"))
    assert (modes, torch.are_deterministic_algorithms_enabled()) == ({True}, False)
