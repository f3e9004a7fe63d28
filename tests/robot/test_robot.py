import asyncio
import json
import shutil
import sys
from pathlib import Path

import commands
import gymnasium
import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rolltree import RobotPolicy, evaluate, load_config, train
from rolltree._util.usercode import load_object
from rolltree.actions import ActionDecodeError, fit_tokenizer
from rolltree.config.robot import RobotConfig
from rolltree.datasets.video import read_video
from rolltree.episodes import EpisodeStore
from rolltree.errors import InputError
from rolltree.preferences.reward_model import RewardModel
from rolltree.robot.codec import ChunkGrammar, RobotCodec, StateBins
from rolltree.robot.scratch import scratch_model
from rolltree.robot.simulated import Robot

POINT = Path(__file__).with_name("point.py")
SMALL = {"robot.width": 32, "robot.layers": 1, "robot.state_bins": 16, "robot.vocab_size": 16}
SMALL |= {"robot.method": "bins"}
SMALL |= {"robot.horizon": 4, "robot.demonstrations": 4, "train.batch_size": 16}
SMALL |= {"train.sft_steps": 1, "train.steps": 2, "eval.episodes": 0, "env.max_steps": 16}
SMALL |= {"rollout.group_size": 4, "rollout.groups_per_step": 1}
ON_POINT = SMALL | {"env.task": f"{POINT}:Point", "env.expert": f"{POINT}:expert", "env.execute": 2}
LEARNING = ON_POINT | {"robot.demonstrations": 40, "train.sft_steps": 120, "train.steps": 121}
LEARNING |= {"eval.episodes": 20, "env.max_steps": 24}


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("robot") / "run"
    train(load_config("robot", LEARNING), folder)
    return folder


def trained(run, **more):
    return load_config("robot", LEARNING | {"model.name": run / "model"} | more)


def codec(method="bins", joints=1, **more):
    chunks = np.random.default_rng(0).uniform(-3, 3, (200, 6, joints))
    tokenizer = fit_tokenizer(chunks, method, vocab_size=300)
    states = StateBins.fit(np.array([[-1, -1, -8], [1, 1, 8]]), range(3), 8)
    return RobotCodec(tokenizer, states, {}, [-2] * joints, [2] * joints, ["go"], **more)


CODECS = [codec(method, 2) for method in ("phrases", "residual-fast", "intent", "fast", "bins")]
CODECS.append(codec("phrases", 2, own_positions=3))


def test_the_policy_learns_in_closed_loop(run):
    summary = json.loads((run / "summary.json").read_text())
    assert summary["before"]["success_rate"] <= 0.3
    assert summary["after"]["success_rate"] >= 0.9
    *warm_up, last = commands.lines(run / "metrics.jsonl")
    assert (last["algorithm"], last["counts"].get("invalid_actions", 0)) == ("grpo", 0)
    rates = [step["learning_rate"] for step in warm_up]
    assert rates == pytest.approx(np.linspace(rates[0], 0, 121)[:-1])


def test_each_chunk_is_a_session_with_the_probabilities_of_plain_transformers(run, tmp_path):
    evaluate(trained(run, **{"eval.temperature": 1.5}), tmp_path / "play", episodes=2)
    policy = tiny.load(run / "model", lora_rank=0)
    for episode in EpisodeStore.of_run(tmp_path / "play"):
        assert len(episode.sessions) == episode.counts["turns"] > 1
        assert {len(session.messages) for session in episode.sessions} == {3}
        for session in episode.sessions:
            with torch.no_grad():
                expected = tiny.plain_logprobs(policy, session)[0].tolist()
            assert tiny.recorded_logprobs(session).tolist() == pytest.approx(expected, abs=1e-3)


def test_history_can_be_kept(run, tmp_path):
    evaluate(trained(run, **{"context.history": True}), tmp_path / "play", episodes=1)
    (episode,) = EpisodeStore.of_run(tmp_path / "play")
    assert len(episode.sessions) == 1 < episode.counts["turns"]


def test_the_saved_model_acts_alone_as_it_did_in_evaluation(run, tmp_path):
    policy = RobotPolicy.from_pretrained(shutil.copytree(run / "model", tmp_path / "moved"))
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "moved")
    world = load_object(f"{POINT}:Point")()
    episode = next(e for e in EpisodeStore.of_run(run / "evaluations/after") if e.success)
    (state, _), rewards, won = world.reset(seed=episode.seed), [], False
    while not won:
        for action in policy.act(state)[:2]:
            if not won:
                state, reward, *_, info = world.step(np.float32(action))
                won, rewards = info["success"], [*rewards, reward]
    assert episode.reward == pytest.approx(1 + sum(rewards))
    with pytest.raises(InputError, match="2 values; this model reads 3"):
        policy.act([0, 0])
    with pytest.raises(InputError, match="not finite"):
        policy.act([0, np.nan, 7])


def test_the_baselines_and_a_video(run, tmp_path):
    assert evaluate(trained(run), tmp_path / "s", policy="scripted")["success_rate"] == 1
    assert evaluate(trained(run), tmp_path / "r", policy="random")["success_rate"] <= 0.3
    evaluate(trained(run), tmp_path / "m", episodes=1, video=tmp_path / "one.mp4")
    first, *_, last = (
        np.argwhere(f[..., 0] > 100).mean(0) for f in read_video(tmp_path / "one.mp4")
    )
    assert np.linalg.norm(last - 16) < 5 < np.linalg.norm(first - 16)


JUDGE = POINT.parents[1] / "fixtures/reward-model-1"
JUDGED = {"robot.reward_model": JUDGE, "train.sft_steps": 0, "train.batch_size": 8}
JUDGED |= {"env.success_bonus": 0, "env.reward_scale": 0}


def test_a_run_with_a_refitted_reward_model_resumes_exactly(run, tmp_path):
    settings = JUDGED | {"deterministic": True, "eval.episodes": 0, "rollout.temperature": 3}
    train(trained(run, **settings, **{"train.steps": 2}), tmp_path / "whole")
    train(trained(run, **settings, **{"train.steps": 1}), tmp_path / "cut")
    train(trained(run, **settings, **{"train.steps": 2}), tmp_path / "cut", resume=True)
    steps = commands.lines(tmp_path / "cut/metrics.jsonl")
    assert [step["counts"]["checked"] for step in steps] == [4, 1]
    for file in ("tensors.safetensors", "reward_model.safetensors"):
        whole, cut = (tmp_path / n / "checkpoints/step-00000002" / file for n in ("whole", "cut"))
        assert whole.read_bytes() == cut.read_bytes()


def test_a_reward_model_scores_the_frames_of_an_episode(run, tmp_path):
    evaluate(trained(run, **JUDGED), tmp_path / "judged", episodes=3)
    episode, *others = EpisodeStore.of_run(tmp_path / "judged")
    robot = Robot(ON_POINT["env.task"], execute=2, max_steps=24, stop_at_success=False)
    robot.codec = RobotCodec.load(run / "model/robot.json")
    frames, _ = robot._replay(episode)
    expected = RewardModel.from_pretrained(JUDGE).predict("Point", frames[::2]).success
    assert episode.reward_parts == pytest.approx({"reward_model": expected})
    assert any(other.reward != episode.reward for other in others)


@given(st.sampled_from(CODECS), st.integers(0, 999))
def test_whatever_the_grammar_allows_is_a_chunk_within_the_bounds(codec, seed):
    grammar = ChunkGrammar(codec, {word: n + 9 for n, word in enumerate(codec.action_tokens)}, 2)
    random, written = np.random.default_rng(seed), []
    while allowed := grammar.allowed(written):
        written.append(allowed[random.integers(len(allowed))])
    words = [codec.action_tokens[token - 9] for token in written[:-1]]
    chunk = codec.read("".join(words))
    assert (written[-1], chunk.shape, np.abs(chunk).max() <= 2) == (2, (6, 2), True)
    for wrong in (words[:-1], [*words, "hello"], [*words, "<|a99999|>"]):
        with pytest.raises(ActionDecodeError):
            codec.read("".join(wrong))


def test_phrases_for_similar_motions_start_with_similar_embeddings():
    chunks = np.random.default_rng(0).uniform(-1, 1, (400, 1, 1)).repeat(4, axis=1)
    tokenizer = fit_tokenizer(chunks, vocab_size=64)
    codec = RobotCodec(tokenizer, None, {}, [-1], [1], ["go"], own_positions=1)
    model, text = scratch_model(codec, RobotConfig(layers=1), 0, ())
    ids = [text.encode(codec.write(np.full((4, 1), x)))[0] for x in np.linspace(-0.9, 0.9, 12)]
    rows = model.get_output_embeddings().weight[ids]
    nearest = torch.cdist(rows, rows).fill_diagonal_(torch.inf).argmin(1)
    assert (nearest - torch.arange(12)).abs().tolist() == [1] * 12


def test_after_one_demonstration_the_bins_still_tell_other_starts_apart(tmp_path):
    train(load_config("robot", ON_POINT | {"robot.demonstrations": 1, "train.steps": 1}), tmp_path)
    bins = RobotCodec.load(tmp_path / "model/robot.json").states
    assert max(bins.low) < -1 < 1 < min(bins.high)


@pytest.mark.parametrize("noise", [0, 0.3])
def test_simulated_episodes_shorter_than_the_horizon_are_demonstrated(noise):
    robot = Robot(f"{POINT}:Point", expert=f"{POINT}:expert", max_steps=12)
    moments = robot.demonstrate(1, 20, noise, 0, lambda: None).moments
    actions = [np.clip(-3 * moment.state[:2], -1, 1) for moment in moments]
    assert 0 < len(moments) < 12 if noise else len(moments) == 12
    for at, moment in enumerate(moments):
        assert moment.chunk == pytest.approx(np.array(actions[at:] + actions[-1:] * 20)[:20])


def test_states_past_the_fitted_range_have_bins_of_their_own():
    bins = StateBins.fit(np.array([[0.0, 5], [1.0, 5]]), range(2), 8)
    words = [bins.write([x, 5]) for x in (-9, 0, 0.55, 1, 9)]
    assert words == [f"<|s0_{n}|>" for n in (0, 1, 4, 6, 7)]


def test_rewards_are_gymnasiums_and_an_invalid_chunk_pays_for_the_time_left():
    robot, plain = Robot("Pendulum-v1", execute=4, max_steps=10), gymnasium.make("Pendulum-v1")
    robot.codec = codec()
    reply = robot.codec.write(np.full((6, 1), 2.9))
    plain.reset(seed=5)
    expected = [plain.step(np.float32([torque]))[1] for torque in [2] * 4 + [0] * 6]

    async def play():
        await robot.reset(5)
        return await robot.step(reply), await robot.step("stand still")

    moved, refused = asyncio.run(play())
    assert (moved.reward, refused.reward) == pytest.approx((sum(expected[:4]), sum(expected[4:])))
    assert (moved.done, refused.done, bool(refused.info["invalid_action"])) == (False, True, True)


def test_a_resumed_run_ends_with_the_same_weights(tmp_path, model_folder, monkeypatch):
    settings = ON_POINT | {"deterministic": True, "train.steps": 3}
    train(load_config("robot", settings), tmp_path / "whole")
    train(load_config("robot", settings | {"train.steps": 2}), tmp_path / "cut")
    train(load_config("robot", settings), tmp_path / "cut", resume=True)
    whole, cut = (tmp_path / name / "model/model.safetensors" for name in ("whole", "cut"))
    assert whole.read_bytes() == cut.read_bytes()
    monkeypatch.setattr(load_object(f"{POINT}:Point"), "pace", 0.2)
    with pytest.raises(InputError, match="the demonstrations have changed"):
        train(load_config("robot", settings), tmp_path / "cut", resume=True)


@pytest.mark.parametrize(
    ("name", "observe", "rank"),
    [("gpt2", "state", 0), ("idefics3", "both", 4), ("qwen2_5_vl", "camera", 0)],
)
def test_a_pretrained_model_takes_the_small_ones_place(tmp_path, model_folder, name, observe, rank):
    settings = {"model.name": model_folder(name), "model.lora_rank": rank, "env.observe": observe}
    train(load_config("robot", ON_POINT | settings), tmp_path / "run")
    _, step = commands.lines(tmp_path / "run/metrics.jsonl")
    assert (step["errors"], step["max_logprob_gap"] < 1e-3, step["grad_norm"] > 0) == (0, 1, 1)
    policy = RobotPolicy.from_pretrained(tmp_path / "run/model")
    assert policy.act([0.5, 0.5, 7], frame=np.zeros((32, 32, 3), np.uint8)).shape == (4, 2)


def test_a_text_model_is_refused_a_camera(tmp_path, model_folder):
    settings = ON_POINT | {"model.name": model_folder(), "env.observe": "camera"}
    with pytest.raises(InputError, match="cannot see"):
        train(load_config("robot", settings), tmp_path / "run")


def test_the_recipe_runs_on_meta_world(tmp_path, model_folder):
    train(load_config("robot", SMALL | {"env.max_steps": 40}), tmp_path / "run")
    assert commands.lines(tmp_path / "run/metrics.jsonl")[-1]["errors"] == 0
    saved = json.loads((tmp_path / "run/model/robot.json").read_text())
    assert {0, 1, 2, 36, 37, 38} <= set(saved["states"]["columns"])


def test_sft_from_a_lerobot_folder_lowers_the_held_out_error(tmp_path, shared_data, model_folder):
    settings = {key: value for key, value in SMALL.items() if key.startswith("robot")}
    settings |= {"train.data": shared_data / "so101_v30", "eval.episodes": 40}
    settings |= {"train.batch_size": 16, "train.steps": 300}
    summary = train(load_config("robot", settings), tmp_path / "run")
    before, after = (-summary[k]["reward_parts"]["action_error"] for k in ("before", "after"))
    assert 0 < after < 0.8 * before


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("train", {"env.task": "reech-v3"}, "reach-v3"),
        ("train", {"env.task": "CartPole-v1", "env.expert": f"{POINT}:expert"}, "not in a Box"),
        ("train", {"env.task": "Pendulum-v1"}, "env.expert"),
        ("train", ON_POINT | {"robot.state_columns": [3]}, "no column 3"),
        ("train", ON_POINT | {"rollout.max_new_tokens": 8}, "a chunk takes 9 tokens"),
        ("train", ON_POINT | {"env.expert": "builtins:len"}, "env.expert failed"),
        ("train", {"train.data": "typo"}, "not a LeRobot folder"),
        ("eval", {}, "model/ folder"),
        ("serve", {}, "not served"),
    ],
)
def test_bad_settings_get_one_line(tmp_path, monkeypatch, capsys, command, settings, message):
    monkeypatch.chdir(tmp_path)
    done = commands.run(capsys, command, "robot", *commands.sets(settings))
    assert (done.code, message in done.err.splitlines()[-1]) == (2, True), done.err
    assert not list(tmp_path.glob("runs/*"))


def test_without_the_extra_the_message_has_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld.policies", None)
    with pytest.raises(InputError, match=r'pip install "\.\[robot\]"'):
        train(load_config("robot"), tmp_path / "run")


def test_a_users_own_classes_get_the_codec(tmp_path):
    scope = {}
    exec(commands.blocks("robots.md", "python")[1], scope)
    settings = {key: value for key, value in SMALL.items() if not key.startswith("env.")}
    settings |= {"robot.demonstrations": 200, "train.sft_steps": 100, "train.steps": 101}
    settings |= {"eval.episodes": 20}
    config = load_config("robot", settings | {"env.name": scope["Slider"]})
    summary = train(config, tmp_path / "slider")
    assert config.is_robot
    assert summary["before"]["success_rate"] < 0.5 < 0.8 < summary["after"]["success_rate"]

    class Mine(Robot):
        pass

    objects = {f"env.{k}": load_object(ON_POINT[f"env.{k}"]) for k in ("task", "expert")}
    train(load_config("robot", ON_POINT | objects | {"env.name": Mine}), tmp_path / "mine")
    train(load_config("robot", ON_POINT), tmp_path / "named")
    assert commands.untimed(tmp_path / "mine")[0] == commands.untimed(tmp_path / "named")[0]
