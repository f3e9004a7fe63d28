"""Checks exactness, speed and memory on a GPU, with random models. It downloads nothing.

    python benchmarks/gpu.py [--tiny] [--vllm ENVIRONMENT]

Plain transformers is the judge of exactness, and is timed too, as is TRL where it is installed.
Without a GPU, give --tiny. The exit code is 1 if a check fails.
"""

import argparse
import gc
import importlib.util
import json
import random
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import rolltree
from rolltree.algorithms import TrainingSample, group_advantages, ppo_loss, sft_loss
from rolltree.runs.plan import plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant{% endif %}"
)
GROUP, RATE, TIMED_STEPS = 8, 1e-6, 2
# For each dtype: the mean error of a log-probability, and the error of the gradient over its norm.
TOLERANCES = {"float32": (1e-3, 1e-3), "bfloat16": (0.05, 0.1), "float16": (0.01, 0.03)}
HALF = "float16" if DEVICE == "cuda" and not torch.cuda.is_bf16_supported(False) else "bfloat16"
NF4 = {"model.quantize": "nf4"}


@dataclass(frozen=True)
class Size:
    shape: dict
    groups: int
    prompt_tokens: int
    new_tokens: int
    micro_batch: int


def size_of(*, tiny):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    values = (512, 32, 48, 2, 4) if tiny else (151_936, 1536, 8960, 28, 12)  # As Qwen2.5-1.5B.
    shape = dict(zip(names.split(), values, strict=True), num_key_value_heads=2)
    return Size(shape, 2, 24, 8, 8) if tiny else Size(shape, 8, 512, 128, 8)


def long_size(*, tiny):
    """One long episode on Qwen3-8B's shape, or on a card under 24 GB on Qwen3-4B's."""
    if tiny:
        return replace(size_of(tiny=True), prompt_tokens=300)
    large = torch.cuda.mem_get_info()[1] > 23e9
    hidden, wide, tokens = (4096, 12_288, 15_800) if large else (2560, 9728, 3800)
    shape = dict(vocab_size=151_936, hidden_size=hidden, intermediate_size=wide, head_dim=128)
    shape |= dict(num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8)
    return Size(shape | {"tie_word_embeddings": not large}, 1, tokens, 128, 1)


def save_random_model(folder, size):
    """A model with an adapter that is not zero, and a tokenizer whose words are numbers."""
    words = [
        "</s>",
        "<s>",
        "?",
        "user",
        "assistant",
        *map(str, range(size.shape["vocab_size"] - 5)),
    ]
    vocabulary = tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="?")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "</s>", "pad_token": "</s>", "bos_token": "<s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE, **special
    ).save_pretrained(folder / "base")
    torch.manual_seed(0)
    ends = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 1}
    usual = {"tie_word_embeddings": True, "max_position_embeddings": 32_768}
    config = transformers.LlamaConfig(**usual | size.shape, **ends)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    adapted = peft.get_peft_model(model, lora())
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.002)
    adapted.save_pretrained(folder / "adapter")


def lora():
    return peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


def plain_model(folder, dtype, quantize=None):
    options = {"dtype": dtype, "device_map": {"": DEVICE}}
    if quantize:
        four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": quantize}
        options["quantization_config"] = transformers.BitsAndBytesConfig(**four_bits)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", **options)
    return peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).train()


def prompts_of(size):
    draw = random.Random(0)
    texts = [draw.choices(range(500), k=size.prompt_tokens) for _ in range(size.groups)]
    return [[{"role": "user", "content": " ".join(map(str, text))}] for text in texts]


def random_reward(completions, **_):
    return [random.random() for _ in completions]


def learner_of(folder, size, dtype, **more):
    return rolltree.Learner(config_of(folder, size, dtype, **more))


def config_of(folder, size, dtype, **more):
    settings = {"model.name": folder / "adapter", "model.compute_dtype": dtype, "eval.episodes": 0}
    settings |= {"env.data": [{"prompt": p} for p in prompts_of(size)], "env.reward": random_reward}
    settings |= {"rollout.groups_per_step": size.groups, "rollout.group_size": GROUP}
    settings |= dict.fromkeys(["rollout.min_new_tokens", "rollout.max_new_tokens"], size.new_tokens)
    return rolltree.load_config("qa", settings | more)


def plain_logprobs(model, ids, new):
    """Of the last `new` tokens of each row, where the end token could not be sampled."""
    logits = model(ids[:, :-1], logits_to_keep=new).logits.float()
    logits[..., 0] = -torch.inf
    return logits.log_softmax(-1).gather(2, ids[:, -new:, None])[..., 0]


def check_exactness(folder, size, dtype, **more):
    """Against plain transformers in float32, one row at a time."""
    optimizer = {"train.max_grad_norm": 1e9, "train.adam_beta1": 0.9}
    with learner_of(folder, size, dtype, **optimizer, **more) as learner:
        groups = learner.sample(prompts_of(size)[:2], 3, max_new_tokens=size.new_tokens)
        episodes = [episode for group in groups for episode in group]
        scored = torch.stack([torch.tensor(values) for values in learner.logprobs(episodes)])
        learner.forward_backward([TrainingSample(episode) for episode in episodes], sft_loss)
        learner.optim_step(0)
        shutil.rmtree(folder / dtype, ignore_errors=True)
        learner.save_state(folder / dtype)
    del learner
    # After one step, AdamW's first moment is a tenth of the gradient.
    state = load_file(folder / dtype / "tensors.safetensors")
    sessions = [episode.sessions[0] for episode in episodes]
    recorded = torch.tensor([session.logprobs[-size.new_tokens :] for session in sessions])
    model, expected = plain_model(folder, torch.float32, more.get("model.quantize")), []
    for session in sessions:
        ids = torch.tensor([session.token_ids], device=DEVICE)
        logprobs = plain_logprobs(model, ids, size.new_tokens)
        (-logprobs.mean() / len(sessions)).backward()
        expected.append(logprobs[0].detach().cpu())
    grads = {n: w.grad.cpu() for n, w in model.named_parameters() if w.requires_grad}
    errors = torch.stack([(10 * state[f"exp_avg/{n}"] - grad).norm() for n, grad in grads.items()])
    figures = {
        "sampled": (recorded - torch.stack(expected)).abs().mean().item(),
        "scored": (scored - torch.stack(expected)).abs().mean().item(),
        "gradient": (errors.norm() / torch.nn.utils.get_total_norm(grads.values())).item(),
    }
    logprob, gradient = TOLERANCES[dtype]
    exact = figures["sampled"] < logprob > figures["scored"] and figures["gradient"] < gradient
    return figures | {"passed": exact}


def check_gap(folder, size, dtype):
    """Sampling must get the whole of ten small updates."""
    gaps = []
    with learner_of(folder, size, dtype) as learner:
        for _ in range(11):
            (group,) = learner.sample(prompts_of(size)[:1], GROUP)
            batch = [TrainingSample(episode, (-1) ** i) for i, episode in enumerate(group)]
            gaps.append(learner.forward_backward(batch, ppo_loss)["logprob_gap"])
            learner.optim_step(1e-4)
    return {"before": gaps[0], "after": gaps[-1], "passed": gaps[-1] < 2 * gaps[0] + 1e-3}


def check_plan(folder, size, dtype):
    config = config_of(folder, size, dtype, **{"train.steps": 5})
    planned, started = plan(config, progress=rolltree.Progress()), now()
    rolltree.train(config, folder / "run")
    return {"planned": planned, "step_seconds": (now() - started) / config.train.steps}


def count_launches(folder, size, dtype):
    """Of a decoding step, from the difference between two lengths of reply."""
    counts = []
    with learner_of(folder, size, dtype, **{"rollout.min_new_tokens": 0}) as learner:
        for tokens in (2, 2, 6):
            with torch.profiler.profile() as profile:
                learner.sample(["1"], GROUP, max_new_tokens=tokens)
            counts.append(sum(event.device_type.name == "CUDA" for event in profile.events()))
    return {"launches": (counts[2] - counts[1]) / 4}


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(step):
    step()
    started = now()
    for _ in range(TIMED_STEPS):
        step()
    return {"step_seconds": (now() - started) / TIMED_STEPS}


def time_rolltree(folder, size, dtype, **more):
    def step():
        batch = [
            TrainingSample(episode, advantage)
            for group in learner.rollout()
            for episode, advantage in zip(
                group, group_advantages([e.reward for e in group]), strict=True
            )
        ]
        learner.forward_backward(batch, ppo_loss)
        learner.optim_step(RATE)

    with learner_of(folder, size, dtype, **more) as learner:
        return timed(step)


def time_transformers(folder, size, dtype):
    model = plain_model(folder, getattr(torch, dtype))
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], RATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    ids = tokenizer.apply_chat_template(prompts_of(size), add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(ids, device=DEVICE).repeat_interleave(GROUP, 0)
    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], size.new_tokens)

    def step():
        rows = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths
        )
        for part in rows.split(size.micro_batch):
            advantages = torch.randn(len(part), 1, device=DEVICE)
            (-advantages * plain_logprobs(model, part, size.new_tokens)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed(step)


def time_trl(folder, size, dtype):
    import datasets
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(now())

    config = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=DEVICE == "cpu",
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": dtype},
        gradient_checkpointing=False,
        per_device_train_batch_size=size.micro_batch,
        gradient_accumulation_steps=size.groups * GROUP // size.micro_batch,
        num_generations=GROUP,
        max_completion_length=size.new_tokens,
        generation_kwargs={"min_new_tokens": size.new_tokens},
        learning_rate=RATE,
        max_steps=1 + TIMED_STEPS,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts_of(size)])
    options = {"train_dataset": data, "peft_config": lora(), "callbacks": [Clock()]}
    trainer = trl.GRPOTrainer(str(folder / "base"), random_reward, config, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return {"step_seconds": (ends[-1] - ends[0]) / TIMED_STEPS}


def run(size, jobs):
    """Prints a line for each job, and returns whether all passed."""
    passed = True
    with tempfile.TemporaryDirectory() as name:
        save_random_model(Path(name), size)
        for job, dtype, settings in jobs:
            gc.collect()
            if DEVICE == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            result = job(Path(name), size, dtype, **settings)
            if DEVICE == "cuda":
                result["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
            passed &= result.get("passed", True)
            line = {"job": job.__name__, "dtype": dtype, "prompt_tokens": size.prompt_tokens}
            print(json.dumps(line | settings | result), flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="models of 2 layers, for a CPU")
    parser.add_argument("--vllm", metavar="ENVIRONMENT", help="also time vllm.colocate")
    given = parser.parse_args()
    if DEVICE == "cpu" and not given.tiny:
        parser.error("there is no CUDA device. Give --tiny.")
    transformers.logging.disable_progress_bar()
    weights = [{}, NF4] if importlib.util.find_spec("bitsandbytes") else [{}]
    jobs = [(check_exactness, dtype, {}) for dtype in dict.fromkeys(["float32", HALF, "float16"])]
    # With so small a micro-batch, the rows are cut along their length.
    jobs += [
        (check_exactness, HALF, more) for more in ({"train.micro_batch_tokens": 16}, *weights[1:])
    ]
    jobs += [(job, HALF, {}) for job in (check_gap, check_plan, time_rolltree, time_transformers)]
    jobs += [(time_trl, HALF, {})] if importlib.util.find_spec("trl") else []
    jobs += [(time_rolltree, HALF, {"vllm.colocate": given.vllm})] if given.vllm else []
    long_jobs = [(count_launches, HALF, {}), *((time_rolltree, HALF, more) for more in weights)]
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    passed = run(size_of(tiny=given.tiny), jobs) & run(long_size(tiny=given.tiny), long_jobs)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
