"""Times a whole GRPO step, sampling and update, in rolltree and in TRL, on this machine's CPU.

    python benchmarks/speed.py [--workload single-turn] [--steps 3] [--trl-micro-batches 1 2 4]

Each side runs in a process of its own, one after the other. The first step is not timed.
"""

import argparse
import asyncio
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, LORA_RANK = 2, 8, 8
WORDS = ["river", "stone", "green", "house", "seven", "paper", "light", "horse", "music", "table"]


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    shared_tokens: int
    new_tokens: int


WORKLOADS = {"single-turn": Workload(256, 192, 32), "little-to-share": Workload(16, 5, 128)}


def random_reward(completions, **_):
    return [random.random() for _ in completions]


def prompts(workload):
    """Conversations that come to exactly the workload's tokens under the chat template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def conversation(shared, own, index):
        text = " ".join([*random.Random(0).choices(WORDS, k=shared), WORDS[index]])
        text = " ".join([text, *random.Random(index + 1).choices(WORDS, k=own)])
        return [{"role": "system", "content": text}, {"role": "user", "content": "Go"}]

    def ids(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    shared = workload.shared_tokens - len(tokenizer.encode("<|im_start|>system\n"))
    own = workload.prompt_tokens - len(ids(conversation(shared, 0, 0)))
    made = [conversation(shared, own, index) for index in range(PROMPTS)]
    first, second = map(ids, made)
    assert len(first) == len(second) == workload.prompt_tokens
    assert [a == b for a, b in zip(first, second, strict=True)].index(
        False
    ) == workload.shared_tokens
    return made


def time_rolltree(workload, steps, folder):
    from rolltree import load_config
    from rolltree.recipes.training import open_run

    data = folder / "tasks.jsonl"
    data.write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts(workload)))
    settings = {
        "model.name": MODEL,
        "model.lora_rank": LORA_RANK,
        "model.device": "cpu",
        "env.data": str(data),
        "env.reward": f"{__file__}:random_reward",
        "rollout.groups_per_step": PROMPTS,
        "rollout.group_size": SAMPLES,
        "rollout.min_new_tokens": workload.new_tokens,
        "rollout.max_new_tokens": workload.new_tokens,
        "train.learning_rate": 1e-6,
        "eval.episodes": 0,
    }

    async def timed(run):
        (phase,) = run.phases()
        trainer, results = run.trainer(phase), []
        for step in range(1, steps + 2):
            run.engine.seconds.clear()
            started = time.perf_counter()
            metrics = await run.step(phase, trainer, step)
            seconds = time.perf_counter() - started
            assert metrics["trained_tokens"] == PROMPTS * SAMPLES * workload.new_tokens
            assert metrics["max_logprob_gap"] < 1e-3
            results.append(
                {"step": seconds, **run.engine.seconds, "update": metrics["update_seconds"]}
            )
        return results

    with open_run(load_config("qa", settings), folder / "run") as (run, _):
        return asyncio.run(timed(run))


def time_trl(workload, steps, folder, micro_batch):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    results = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            results.append({"step": time.perf_counter() - self.started})

    def reward(completions, completion_ids, **_):
        assert [len(ids) for ids in completion_ids] == [workload.new_tokens] * PROMPTS * SAMPLES
        return random_reward(completions)

    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        beta=0.0,
        learning_rate=1e-6,
        max_steps=steps + 1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        MODEL,
        reward,
        config,
        train_dataset=Dataset.from_dict({"prompt": prompts(workload)}),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"),
        callbacks=[Clock()],
    ).train()
    return results


def measure_here(arguments):
    workload = WORKLOADS[arguments.workload]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.side == "rolltree":
            steps = time_rolltree(workload, arguments.steps, Path(folder))
        else:
            steps = time_trl(workload, arguments.steps, Path(folder), int(arguments.side))
    medians = {part: statistics.median(step[part] for step in steps[1:]) for part in steps[0]}
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(json.dumps(medians | {"peak_gb": peak}))


def measure_apart(arguments, side):
    options = ["--workload", arguments.workload, "--steps", str(arguments.steps), "--side", side]
    done = subprocess.run([sys.executable, __file__, *options], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    name = side if side == "rolltree" else f"TRL, micro-batch {side}"
    parts = ", ".join(
        f"{k} {result[k]:.1f}" for k in ("prefill", "decode", "update") if k in result
    )
    print(
        f"{name:20} {result['step']:6.1f} s a step  {result['peak_gb']:.2f} GB  {parts}", flush=True
    )
    return result["step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="single-turn")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trl-micro-batches", nargs="+", default=["1", "2", "4"])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure_here(arguments)
        return
    ours = measure_apart(arguments, "rolltree")
    best = min(measure_apart(arguments, size) for size in arguments.trl_micro_batches)
    print(f"rolltree is {best / ours:.1f} times as fast as TRL at its best setting.")


if __name__ == "__main__":
    main()
