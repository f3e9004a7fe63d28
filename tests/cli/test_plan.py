import itertools
import json
from types import SimpleNamespace

import commands
import pytest
import tiny
import transformers

from rolltree import Progress, load_config
from rolltree.engines import local
from rolltree.models.policy import Policy
from rolltree.runs import plan


@pytest.fixture
def qwen3_8b(tmp_path):
    """Its config, and no weights."""
    shape = dict(hidden_size=4096, intermediate_size=12_288, num_hidden_layers=36)
    transformers.Qwen3Config(**shape, num_key_value_heads=8).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return ["--set", f"model.name={tmp_path}"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--gpu-gb 24", "It fits."),
        ("--gpu-gb 16", "It does not fit. Set model.quantize=nf4."),
        ("--gpu-gb 24 --set model.lora_rank=0", "Set model.lora_rank=8."),
        ("--gpu-gb 10", "Set model.quantize=nf4 and context.max_tokens=8000."),
        ("--gpu-gb 6", "Choose a smaller model.name"),
        ("--set model.device=cpu", "Set model.quantize=nf4."),
    ],
)
def test_it_names_the_key_that_makes_a_model_fit(capsys, monkeypatch, qwen3_8b, arguments, said):
    monkeypatch.setattr(plan, "host_bytes", lambda: 24e9)
    done = commands.run(capsys, "plan", "qa", *qwen3_8b, *arguments.split())
    assert (done.code, said in done.out, "calculated" in done.out) == (0, True, True), done


def test_a_trial_leaves_nothing_behind(capsys, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"model.name": model_folder(), "rollout.max_new_tokens": 4, "train.sft_steps": 1}
    done = commands.run(capsys, "plan", "qa", "--json", *commands.sets(settings))
    found = json.loads(done.out)
    assert (found["fits"], found["measured"], [*tmp_path.iterdir()]) == (True, True, [])
    assert found["total_seconds"] > 30 * found["step_seconds"] > 0
    assert found["peak_memory_gb"] > 0.1


def test_a_long_step_is_scaled_up_from_a_part(model_folder, monkeypatch):
    """On a clock by which a forward pass takes 10 s, and each of its tokens 1 s."""
    clock, rewards = SimpleNamespace(now=0), itertools.count()

    def hidden(policy, packed, attention, own=Policy.hidden):
        clock.now += 10 + len(packed)
        return own(policy, packed, attention)

    monkeypatch.setattr(Policy, "hidden", hidden)
    for module in (plan, local):
        fake = vars(module.time) | {"perf_counter": lambda: clock.now}
        monkeypatch.setattr(module, "time", SimpleNamespace(**fake))
    settings = {"model.name": model_folder(), "eval.episodes": 0, "train.steps": 1}
    settings |= {"rollout.max_new_tokens": 12, "deterministic": True}
    settings["env.reward"] = lambda completions, **_: [next(rewards) for _ in completions]
    config, found = load_config("qa", settings), []
    for limit in (0, 1e9):
        monkeypatch.setattr(plan, "_TRIAL_SECONDS", limit)
        found.append(plan.plan(config, progress=Progress())["step_seconds"])
    assert found[0] != found[1]
    assert found[0] == pytest.approx(found[1], rel=0.2)
