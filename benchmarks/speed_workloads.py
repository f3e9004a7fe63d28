"""What both sides of speed.py are given to do."""

import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECURRENT_MODEL = "runs/speed-qwen3.5"
SAMPLES, LORA_RANK, LEARNING_RATE, TURNS = 8, 8, 1e-6, 7
WORDS = ["river", "stone", "green", "house", "seven", "paper", "light", "horse", "music", "table"]


@dataclass(frozen=True)
class Workload:
    groups: int
    new_tokens: int
    prompt_tokens: int = 0
    shared_tokens: int = 0
    algorithm: str = "grpo"
    agent: bool = False
    micro_batch: int = 4
    """TRL's, unless others are asked for."""
    model: str | None = None
    """Where it needs a model of its own."""


WORKLOADS = {
    "little-to-share": Workload(2, 128, 16, 3),
    "single-turn": Workload(2, 32, 256, 192),
    "multi-turn": Workload(1, 48, agent=True, micro_batch=1),
    "sft": Workload(1, 100, 60, algorithm="sft", micro_batch=1),
    "dpo": Workload(1, 100, 60, algorithm="dpo", micro_batch=1),
    "vision": Workload(2, 16, model=VISION_MODEL),
    "recurrent": Workload(2, 32, 256, 192, model=RECURRENT_MODEL),
}
TABLE = ["little-to-share", "single-turn", "multi-turn", "sft", "dpo", "host"]


def random_reward(completions, **_):
    return [random.random() for _ in completions]


def prepared(workload, model):
    """The workload's model. One that has to be made is kept under runs/."""
    from transformers import AutoTokenizer

    if workload.agent and "<tool_call>" not in AutoTokenizer.from_pretrained(model).chat_template:
        taught = Path("runs", f"speed-{Path(model).name}", "model")
        if not taught.exists():
            teach_tool_calls(model, taught)
        return str(taught)
    if workload.model == RECURRENT_MODEL and not Path(RECURRENT_MODEL).exists():
        make_recurrent_model(RECURRENT_MODEL)
    return workload.model or model


def rows(workload, model, steps, folder):
    """No image or pair comes twice, since rolltree would keep its features or its reference."""
    if workload.algorithm != "grpo":
        return [_example(workload, n) for n in range(steps * SAMPLES)]
    if model == VISION_MODEL:
        from rolltree.envs.qa.generated import shapes

        prompt, made = [{"role": "user", "content": "Describe this image."}], []
        for n in range(steps * workload.groups):
            shapes(2**30 + n).messages[0]["content"][0]["image"].save(folder / f"{n}.png")
            made.append({"prompt": prompt, "image": str(folder / f"{n}.png")})
        return made
    return [{"prompt": prompt} for prompt in _prompts(workload, model)]


def _example(workload, number):
    """Of 0.65 to 1.35 times the workload's lengths. Each 8 in a row have those lengths as mean."""
    chance, scale = random.Random(number), 0.65 + 0.1 * (number % SAMPLES)

    def said(role, tokens):
        return [{"role": role, "content": " ".join(chance.choices(WORDS, k=round(scale * tokens)))}]

    sides = ["completion"] if workload.algorithm == "sft" else ["chosen", "rejected"]
    replies = {side: said("assistant", workload.new_tokens) for side in sides}
    return {"prompt": said("user", workload.prompt_tokens), **replies}


def _prompts(workload, model):
    """Conversations that come to exactly the workload's tokens under the chat template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def conversation(shared, own, index):
        words = [*random.Random(0).choices(WORDS, k=shared), ("green", "house")[index]]
        words += random.Random(index + 1).choices(WORDS, k=own)
        return [{"role": "system", "content": " ".join(words)}, {"role": "user", "content": "Go"}]

    def lengths(shared, own):
        first, second = (
            tokenizer.apply_chat_template(conversation(shared, own, n), add_generation_prompt=True)
            for n in range(2)
        )
        alike = [a == b for a, b in zip(first["input_ids"], second["input_ids"], strict=True)]
        return alike.index(False), len(alike)

    shared = workload.shared_tokens - lengths(0, 0)[0]
    own = workload.prompt_tokens - lengths(shared, 0)[1]
    assert lengths(shared, own) == (workload.shared_tokens, workload.prompt_tokens)
    return [conversation(shared, own, index) for index in range(workload.groups)]


def make_recurrent_model(folder):
    """A random Qwen3.5 of 100M weights, with heads as wide as the published ones'."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    config = Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=16,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def teach_tool_calls(model, out):
    """SFT on random legal play, saved in bfloat16 as the models were published. The model gets
    Qwen2.5's template, which TRL knows.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.chat_template_utils import qwen2_5_chat_template

    import rolltree

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = qwen2_5_chat_template
    with tempfile.TemporaryDirectory() as name:
        (template := (folder := Path(name)) / "template.jinja").write_text(tokenizer.chat_template)
        settings = {"model.name": model, "model.chat_template": template}
        settings |= {"env.name": "dispatch-mini", "rollout.max_turns": TURNS}
        config = rolltree.load_config("qa", settings)
        rolltree.evaluate(config, folder / "play", episodes=48, policy="random")
        settings |= {"train.algorithm": "sft", "train.data": folder / "play", "model.lora_rank": 0}
        settings |= {"train.steps": 24, "train.batch_size": 2, "train.learning_rate": 3e-4}
        settings |= {"train.schedule": "linear", "train.checkpoint_every": 0, "eval.episodes": 0}
        rolltree.train(rolltree.load_config("qa", settings), folder / "sft")
        taught = AutoModelForCausalLM.from_pretrained(folder / "sft/model", dtype=torch.bfloat16)
        taught.save_pretrained(out)
    tokenizer.save_pretrained(out)
