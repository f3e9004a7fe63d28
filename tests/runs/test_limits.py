from contextlib import contextmanager
from unittest import mock

import playing
import pytest

from rolltree import InputError, Learner, evaluate, load_config, train
from rolltree._util.key_hints import _OTHERS_NAMES
from rolltree.chat.text import TextCodec
from rolltree.config import known_keys
from rolltree.episodes import EpisodeStore

HUGE = "the cat sat " * 1_700_000 + "END"


@pytest.fixture
def config(model_folder):
    base = {"model.name": str(model_folder()), "context.max_tokens": 400, "eval.episodes": 0}
    return lambda more: load_config("qa", base | {"rollout.max_new_tokens": 8} | more)


@contextmanager
def little_tokenized():
    """To tokenize all of it takes minutes."""
    with mock.patch.object(TextCodec, "_ids", autospec=True, side_effect=TextCodec._ids) as calls:
        yield
    assert 0 < sum(len(call.args[1]) for call in calls.call_args_list) < len(HUGE) / 100


def test_a_prompt_of_20_mb_is_refused_skipped_or_cut_at_once(config, tmp_path):
    def play(mode, prompt=HUGE):
        settings = config(
            {"env.data": [{"q": 1, "prompt": prompt, "answer": "a"}], "rollout.long_prompts": mode}
        )
        out = tmp_path / f"{mode}-{len(prompt)}"
        evaluate(settings, out, policy="scripted")
        return next(iter(EpisodeStore.of_run(out)))

    expected = play("cut", HUGE[-9003:]).sessions[0].token_ids
    for prompt in (HUGE, [{"role": "user", "content": HUGE[:2000]}] * 10_000):
        with (
            little_tokenized(),
            pytest.raises(InputError, match="row index 0: the prompt has far more than"),
        ):
            play("refuse", prompt)
    with little_tokenized():
        assert play("skip").finish_reason == "skipped"
    with little_tokenized():
        assert play("cut").sessions[0].token_ids == expected


def test_a_tools_result_of_20_mb_is_cut_at_once():
    def tokens(result):
        env = type("Loud", (playing.Adding,), {"result": lambda self: result})
        setup = playing.rollout_setup(env, window=1024)
        return playing.play(setup, playing.Says('add {"n": 1}', "Done.")).sessions[-1].token_ids

    expected = tokens(HUGE[:30_000])
    with little_tokenized():
        assert tokens(HUGE) == expected


@pytest.mark.parametrize("part", ["content", "thinking", "tool_calls"])
def test_an_sft_row_of_20_mb_is_refused_or_skipped_at_once(config, tmp_path, part):
    huge = [{"name": "write", "arguments": {"text": HUGE}}] if part == "tool_calls" else HUGE
    reply = [{"role": "assistant", part: huge}]
    rows = [{"prompt": "Hi", "completion": "a"}, {"prompt": "Hi", "completion": reply}]
    settings = {"train.algorithm": "sft", "train.data": rows, "train.steps": 1}
    settings |= {"train.batch_size": 2}
    train(config(settings | {"train.data": rows[:1]}), tmp_path / "warm")
    with little_tokenized(), pytest.raises(InputError, match="row index 1: has far more tokens"):
        train(config(settings), tmp_path / "refused")
    with little_tokenized():
        train(config(settings | {"rollout.long_prompts": "skip"}), tmp_path / "skipped")


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("train.lr", "train.learning_rate"),
        ("actor_rollout_ref.actor.optim.lr", "train.learning_rate"),
        ("rollout.num_generations", "rollout.group_size"),
        ("rollout.n", "rollout.group_size"),
        ("train.max_completion_length", "rollout.max_new_tokens"),
        ("model.r", "model.lora_rank"),
        ("train.temperature", "rollout.temperature or eval.temperature"),
        ("evl.temperature", "eval.temperature"),
        ("train.learning_rat", "train.learning_rate"),
        ("train.warmup_ratio", "train.lr_warmup_steps"),
        ("train.loss_type", "train.loss or train.loss_mean"),
        ("algorithm.gamma", "train.discount"),
        ("algorithm.filter_groups", "rollout.max_extra_groups"),
        ("train.optim", None),
        ("rollout.repetition_penalty", None),
        ("model.lora_dropout", None),
    ],
)
def test_other_trainers_names_lead_to_ours_and_nothing_is_guessed(key, hint):
    with pytest.raises(InputError, match="unknown key") as refusal:
        load_config("qa", {key: 1})
    assert str(refusal.value).partition("unknown key.")[2] == (
        f" Did you mean {hint}?" if hint else ""
    )


def test_every_hint_names_a_key():
    assert _OTHERS_NAMES.keys() <= known_keys().keys()


@pytest.mark.parametrize(
    ("settings", "longest"),
    [
        ({}, 8),
        ({"rollout.max_new_tokens": 12, "rollout.min_new_tokens": 12}, 12),
        ({"rollout.min_new_tokens": 10}, 10),
        (
            {"env.data": [{"prompt": "the cat", "answer": "sat"}], "rollout.min_new_tokens": 256},
            256,
        ),
    ],
)
def test_generated_questions_have_short_replies_and_a_files_have_long_ones(
    model_folder, settings, longest
):
    base = {"model.name": model_folder(), "rollout.groups_per_step": 1, "eval.episodes": 0}
    with Learner(load_config("qa", base | settings)) as learner:
        [group] = learner.rollout()
    spans = [span for episode in group for span in episode.sessions[0].spans if span.written]
    assert max(len(span.tokens) for span in spans) == longest
