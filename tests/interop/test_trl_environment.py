import pytest
import tiny
from transformers.utils import get_json_schema

from rolltree.errors import InputError
from rolltree.interop import to_trl_environment


def test_tools_rewards_and_metrics():
    env = to_trl_environment("dispatch", mode="easy")()
    schema = get_json_schema(env.assign)["function"]["parameters"]
    assert (schema["required"], schema["properties"]["order"]["type"]) == (
        ["courier", "order"],
        "integer",
    )
    assert env.reset(seed=1, prompt=[]).startswith("You dispatch couriers")
    assert "1 has order 1" in env.assign(courier=1, order=1)
    assert env.assign(courier="first", order=1).startswith("Error")
    reward = env.get_reward()
    assert reward == env.get_reward() < -1
    assert env.hold() == "The episode is over."
    parts = [value for name, value in env.metrics.items() if name.startswith("reward/")]
    assert (sum(parts), env.metrics["abandoned"], env.metrics["steps"]) == (reward, 1, 1)


def test_abandoning_costs_what_timing_out_does():
    env = to_trl_environment("dispatch-mini")()
    env.reset(seed=0)
    abandoned = env.get_reward()
    env.reset(seed=0)
    for _ in range(12):
        env.wait()
    assert (env.get_reward(), env.metrics["abandoned"]) == (pytest.approx(abandoned), 0)


def test_an_environment_without_tools_is_refused():
    with pytest.raises(InputError, match="only through tools"):
        to_trl_environment("qa")


def test_trls_grpo_trainer_takes_a_step_through_the_adapter(tmp_path, monkeypatch):
    import datasets
    import transformers
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen2_5_chat_template

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    words = tiny.tokenizer(qwen2_5_chat_template)
    model = transformers.AutoModelForCausalLM.from_config(tiny.text_config("qwen3"))
    settings = dict(use_cpu=True, bf16=False, max_steps=1, report_to="none", save_strategy="no")
    settings |= dict(num_generations=2, per_device_train_batch_size=2, max_completion_length=400)
    rows = [{"prompt": [{"role": "user", "content": ""}], "seed": 1}]
    trainer = GRPOTrainer(
        model,
        args=GRPOConfig(str(tmp_path), **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=words,
        environment_factory=to_trl_environment("dispatch-mini"),
    )
    # A random model calls no tool, so its first turns are dictated: one goes, and one stops.
    call = '<tool_call>\n{"name": "go_pickup", "arguments": {}}\n</tool_call><|im_end|>'
    turns = iter([[call, "No.<|im_end|>"], ["Done.<|im_end|>"]])
    monkeypatch.setattr(
        trainer,
        "_generate_single_turn",
        lambda *_, **__: ([*map(words.encode, next(turns))], None, None),
    )
    before = model.lm_head.weight.clone()
    trainer.train()
    assert sorted(env.get_reward() for env in trainer.environments) == pytest.approx([-1.1, -0.9])
    assert not before.equal(model.lm_head.weight)


def test_a_file_of_tasks_is_refused_and_not_ignored():
    with pytest.raises(InputError, match="from a seed alone"):
        to_trl_environment("research", data="questions.json")
