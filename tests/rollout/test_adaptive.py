"""Adaptive sampling: which tasks come back, what a branch is given, and what is trained."""

import json
import logging
import math
import shutil
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
import torch
from commands import lines, untimed
from openai import OpenAI
from safetensors.torch import load_file, save_file

from rolltree import InputError, Learner, load_config, train
from rolltree.algorithms import GRPO, TrainingSample, ppo_loss
from rolltree.algorithms.adaptive_batch import adaptive_batch
from rolltree.algorithms.exploration import exploration_advantages
from rolltree.envs import Observation
from rolltree.episodes import EpisodeStore
from rolltree.episodes.record import TurnRecord
from rolltree.rollout.adaptive import (
    MOST_KEPT,
    MOST_SOLVED,
    AdaptiveState,
    further_tries,
    with_replay,
)
from rolltree.rollout.adaptive_store import read_state, write_state
from rolltree.rollout.schedule import PromptGroup
from rolltree.rollout.tasks import Part, TaskPlan

FIXTURE = Path(__file__).parents[1] / "fixtures/adaptive-1"
ROWS = range(1000)
_ticks, _tokens = count(), count(10)
_client = cache(lambda url: OpenAI(base_url=url, api_key="unset"))


def tried(reward, *chances, token=None, length=1):
    """An episode with a turn for each chance."""
    spans, turns = [], []
    for chance in chances or [0.01]:
        turns.append(TurnRecord(0, len(spans) + 1, len(spans) + 2, 0, ""))
        said = tiny.sampled(*[token or next(_tokens)] * length, logprob=math.log(chance) / length)
        spans += [tiny.prompt(1), said]
    episode = tiny.episode(reward, spans, success=reward == 1, turns=tuple(turns))
    return replace(episode, episode_id=f"tried-{next(_tokens)}")


class Steps:
    """Steps of two new tasks, in which a function makes up the episodes."""

    def __init__(self, rows=None):
        self.state, self.step, self.plan = AdaptiveState(), 0, TaskPlan({"": Part(rows)})

    def take(self, play, tasks=None):
        self.step += 1
        tasks, rows = tasks or (2 * self.step, 2 * self.step + 1), self.plan.parts[""].train
        numbers = [*tasks, *(500 + n for n in tasks)]
        drawn = [PromptGroup(f"{self.step}-{n}", n, 8, rows, n) for n in numbers]
        prompts = self.state.prompts(drawn, self.plan, self.step)
        played = [
            [replace(play(p, m), shared_turns=p.shared_turns) for m in range(p.size)]
            for p in prompts
        ]
        groups = list(map(with_replay, prompts, played))
        self.rehearsed = self.state.rehearsals(prompts, groups, self.step, len(tasks))
        self.state = self.state.after(prompts, groups + self.rehearsed, self.step)
        return prompts


def wins_once(prompt, member):
    return tried(float(prompt.group_id == "1-2" and member == 0), 0.9, token=member + 1)


def test_a_rare_success_comes_back_ever_more_seldom_until_the_model_repeats_it():
    steps = Steps()
    steps.take(wins_once)
    fails = lambda prompt, member: tried(0.0, 0.9, token=7)  # noqa: E731
    visits = [n for n in range(2, 30) if any(p.kept for p in steps.take(fails))]
    assert visits == [2, 3, 4, 5, 7, 9, 11, 15, 19, 23]
    while steps.state.open:
        assert steps.step < 31
        steps.take(lambda prompt, member: tried(float(member % 2), 0.9, token=member + 1))


def test_a_success_that_the_same_turns_do_not_repeat_was_luck():
    steps = Steps()
    steps.take(wins_once)
    assert steps.take(wins_once)[-1].kept
    assert not steps.state.open
    assert not steps.state.solved


def test_flat_tasks_of_a_file_get_fewer_episodes_and_open_ones_all():
    steps = Steps(ROWS)

    def play(prompt, member):
        return tried([0.0, 1.0, float(member % 2)][prompt.index], 0.9, token=5)

    sizes = [[p.size for p in steps.take(play, (0, 1, 2))] for _ in range(3)]
    assert sizes == [[8, 8, 8], [4, 4, 8], [4, 4, 8]]
    steps.take(lambda prompt, member: tried(float(member % 2)), (0, 1, 2))
    assert [p.size for p in steps.take(play, (0, 1, 2))] == [8, 8, 8]


@pytest.mark.parametrize(("length", "sizes"), [(20, [4, 4, 4, 4]), (2, [8, 8])])
def test_while_long_episodes_fail_a_step_plays_more_tasks_in_smaller_groups(length, sizes):
    steps = Steps()
    assert [p.size for p in steps.take(lambda *_: tried(0.0, length=length))] == [8, 8]
    assert [p.size for p in steps.take(lambda _, member: tried(member % 2, length=length))] == sizes
    assert [p.size for p in steps.take(lambda *_: tried(0.0))] == [8, 8]


def test_short_replies_that_all_fail_get_further_tries_on_up_to_half_of_the_tasks():
    def further(*groups):
        prompts = [PromptGroup(f"1-{n}", n, 2, ROWS, n) for n in range(len(groups))]
        return [(p.index, p.size, p.again) for p in further_tries(prompts, groups, 1)]

    failed = [tried(0.0), tried(0.0)]
    others = (
        [tried(1.0), tried(1.0)],
        [tried(0.0), tried(0.5)],
        [tried(0.0, length=20)] * 2,
        [tried(0.0, 0.1, 0.1)] * 2,
        [replace(tried(0.0), reward=None)] * 2,
    )
    assert further(*others, failed) == [(5, 6, True)]
    assert further(*[failed] * 4) == [(0, 6, True), (1, 6, True)]


def test_further_tries_are_trained_and_kept_but_not_scored(model_folder, tmp_path):
    calls = count()

    def late(completions, **_):
        return [float(next(calls) == 20) for _ in completions]

    task = {"env.name": "qa", "env.data": [{"prompt": f"{n}?"} for n in range(9)]}
    more = {"env.reward": late, "rollout.groups_per_step": 2, "train.steps": 1}
    train(lock(model_folder, **task, **more), tmp_path / "run")
    (line,) = lines(tmp_path / "run/metrics.jsonl")
    assert (line["episodes"], line["success_rate"]) == (16, 0)
    assert (line["adaptive"]["retries"], line["adaptive"]["kept"]) == (24, 1)
    assert (line["groups"], line["groups_without_variance"]) == (3, 2)


def test_successes_take_the_place_of_groups_that_fail_the_newest_first_and_then_in_turn():
    steps, won = Steps(), {}

    def half_win(prompt, member):
        return won.setdefault(prompt.index, tried(1.0)) if member % 2 else tried(0.0)

    def rehearsed(play):
        steps.take(play)
        tasks = {episode.episode_id: task for task, episode in won.items()}
        return [tasks[replay.parent] for (replay,) in steps.rehearsed]

    assert rehearsed(half_win) == rehearsed(half_win) == rehearsed(lambda *_: tried(1.0)) == []
    assert [rehearsed(lambda *_: tried(0.0)) for _ in range(3)] == [[4, 5], [2, 3], [4, 5]]
    assert rehearsed(lambda p, member: half_win(p, member) if p.index % 2 else tried(0.0)) == [2]


def test_a_failure_is_not_blamed_for_turns_after_all_better_episodes_ended():
    plans = [(1.0, 1), (0.5, 2), (0.0, 1), (0.0, 3)]
    group = [tried(reward, *[0.01] * turns) for reward, turns in plans]
    batch, _, _ = adaptive_batch(GRPO(scale_rewards=False), [group])
    found = [np.broadcast_to(s.advantage, len(s.episode.turns)).tolist() for s in batch]
    assert found == [[0.625], [0.125, 0.125], [-0.375], [-0.375, -0.375, 0]]


def test_spare_tasks_repeat_none_until_a_file_has_been_played_whole():
    plan = TaskPlan({"": Part(range(24))})
    steps = [(step, 4, 8, 4 * step, spare) for step in range(3) for spare in (False, True)]
    groups = [group for step in steps for group in plan.training_groups(7, *step)]
    for field in ("index", "seed", "group_id"):
        assert len({getattr(group, field) for group in groups}) == 24


def test_a_rehearsal_is_trained_as_a_success_and_is_no_flat_group():
    failed = [[replace(tried(0.0), group_id=str(n)) for _ in range(2)] for n in range(4)]
    replay = replace(tried(1.0), source="replay")
    batch, metrics, useful = adaptive_batch(GRPO(), [*failed, [replay]])
    assert [(s.episode, s.advantage) for s in batch if s.weight != 0] == [(replay, 1)]
    assert (metrics, useful) == ({"groups": 4, "groups_without_variance": 4}, 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rows", [None, ROWS])
def test_a_step_plays_at_most_half_as_much_again_and_its_state_is_stored_whole(
    tmp_path, seed, rows
):
    steps, random = Steps(rows), np.random.default_rng(seed)

    def play(prompt, member):
        turns = max(prompt.shared_turns + 1, random.integers(1, 4))
        reward = random.choice([0, 0.5, 1], p=[0.7, 0.2, 0.1]) * (prompt.index % 2)
        return tried(float(reward), *random.random(turns), length=20)

    for _ in range(20):
        prompts = steps.take(play, random.choice(6, 2, replace=False).tolist())
        assert sum(p.size for p in prompts) <= 1.5 * 16
        assert all(p.shared_turns < len(p.kept.turns) for p in prompts if p.kept)
    write_state(steps.state, folder := tmp_path)
    assert read_state(folder) == steps.state
    assert list(read_state(folder).open) == list(steps.state.open)
    assert list(read_state(folder).solved) == list(steps.state.solved) != []


def test_the_kept_episodes_are_bounded():
    steps = Steps()
    steps.take(lambda prompt, member: tried(float(not member)), range(MOST_KEPT + 1))
    assert (len(steps.state.open), len(steps.state.solved)) == (MOST_KEPT, MOST_SOLVED)


def test_the_first_format_of_the_state_opens(tmp_path):
    state = read_state(FIXTURE)
    assert [task.kept.success for task in state.open.values()][:1] == [True]
    assert state.estimates
    shutil.copy(FIXTURE / "adaptive.json", tmp_path)
    with pytest.raises(InputError, match=r"adaptive\.json.*kept/ has 0 episodes"):
        read_state(tmp_path)


def test_the_second_format_of_the_state_opens():
    state = read_state(FIXTURE.with_name("adaptive-2"))
    assert (list(state.open), list(state.solved)) == (["/9"], ["/9", "/5"])
    assert state.open["/9"].kept == state.solved["/9"] != state.solved["/5"]
    assert (state.failed_share, state.estimates["/506"].flat) == (0.53125, 4)


def test_exploration_follows_the_log_of_the_untried_share():
    logits = torch.tensor([4.0, 2.0, 0.5, 0.0], requires_grad=True)
    chances = logits.softmax(0)
    drawn = [0, 0, 0, 1]
    group = [tried(0.0, chances[i].item(), token=i + 5) for i in drawn]
    advantages = torch.tensor(np.concatenate(exploration_advantages(group)), dtype=torch.float32)
    (found,) = torch.autograd.grad(advantages @ logits.log_softmax(0)[drawn], logits)
    untried = 1 - chances[:2].sum()
    (expected,) = torch.autograd.grad((untried + 0.02).log() - 2 * untried, logits)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("group", [[(1.0, 0.9), (0.0, 0.05)], [(0.0, 0.2), (0.0, 0.25)]])
def test_nothing_is_explored_after_a_success_or_while_tries_are_new(group):
    assert not np.hstack(exploration_advantages([tried(*x) for x in group])).any()


class Lock:
    """It opens to three different letters, one in each turn."""

    def __init__(self, clock=False):
        self.clock = clock

    async def reset(self, seed, task=None):
        self.said = ""
        return self._show()

    async def step(self, action):
        self.said += action
        return self._show()

    def _show(self):
        done, opened = len(self.said) == 3, len(set(self.said)) == 3
        text = f"{len(self.said)} {next(_ticks) if self.clock and self.said else ''}"
        return Observation(text, {"opened": float(opened)}, done, legal_actions=list("abc"))


def lock_agent(prompt, base_url, api_key):
    messages = [{"role": "user", "content": "Open."}]
    chat = _client(base_url).with_options(api_key=api_key).chat.completions
    for _ in range(2):
        reply = chat.create(model="any", messages=messages).choices[0].message
        messages += [{"role": "assistant", "content": reply.content}, messages[0]]
    return "", float([m["content"] for m in messages[1::2]] == ["c", "a"])


def lock(model_folder, **more):
    settings = {
        "model.name": model_folder(),
        "deterministic": True,
        "env.name": Lock,
        "rollout.legal_actions_only": True,
        "rollout.groups_per_step": 3,
        "rollout.max_new_tokens": 4,
        "train.steps": 5,
        "train.learning_rate": 1e-3,
        "train.checkpoint_every": 1,
        "eval.episodes": 0,
    }
    return load_config("qa", settings | more)


def said(episode):
    return [[t for span in turn for t in span.tokens] for _, turn in episode.turn_spans()]


@pytest.fixture(scope="module")
def lock_run(model_folder, tmp_path_factory):
    train(lock(model_folder), run := tmp_path_factory.mktemp("lock") / "run")
    return run


def check_branches(run):
    episodes = {episode.episode_id: episode for episode in EpisodeStore.of_run(run)}
    branches = [episode for episode in episodes.values() if episode.source == "branch"]
    for branch in branches:
        parent, cut = episodes[branch.parent], branch.shared_turns
        assert (branch.seed, said(branch)[:cut]) == (parent.seed, said(parent)[:cut])
    assert any(said(branch) != said(episodes[branch.parent]) for branch in branches)
    replays = [episode for episode in episodes.values() if episode.source == "replay"]
    assert replays
    assert all(replay.sessions == episodes[replay.parent].sessions for replay in replays)


def test_an_environments_branch_begins_as_its_parent(lock_run):
    check_branches(lock_run)


def test_an_agents_branch_begins_as_its_parent(model_folder, tmp_path):
    agent = {"env.name": "agent", "env.function": lock_agent, "rollout.reply_format": "[abc]"}
    train(
        lock(model_folder, **agent, **{"train.steps": 3, "rollout.groups_per_step": 2}),
        tmp_path / "run",
    )
    check_branches(tmp_path / "run")


def test_the_scores_are_of_fresh_episodes_alone(lock_run):
    table = EpisodeStore.of_run(lock_run).table(["step", "group_id", "source", "success"])
    for line in lines(lock_run / "metrics.jsonl"):
        groups, others = defaultdict(list), []
        for row in (row for row in table.to_pylist() if row["step"] == line["step"]):
            source = json.loads(row["source"])
            (groups[row["group_id"]] if source == "fresh" else others).append(row["success"])
        assert line["success_rate"] == pytest.approx(fmean(map(fmean, groups.values())))
        assert line["episodes"] == sum(map(len, groups.values()))
        assert sum(line["adaptive"][k] for k in ("retries", "branches", "replays")) == len(others)
        assert line["max_logprob_gap"] < 1e-4


def test_a_resumed_run_is_the_same_run(lock_run, model_folder, tmp_path):
    for steps in (2, 5):
        (tmp_path / "run").mkdir(exist_ok=True)
        train(lock(model_folder, **{"train.steps": steps}), tmp_path / "run", resume=True)
        assert read_state(tmp_path / f"run/checkpoints/step-{steps:08d}").open or steps == 5
    assert untimed(tmp_path / "run") == untimed(lock_run)
    weights = [run / "model/adapter_model.safetensors" for run in (lock_run, tmp_path / "run")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_a_checkpoint_from_within_a_step_has_the_state_before_it(model_folder, tmp_path):
    with Learner(lock(model_folder)) as learner:
        learner.adaptive_rollout()
        learner.save_state(tmp_path / "after")
        learner.adaptive_rollout()
        learner.save_state(tmp_path / "within", step=1)
        learner.save_state(tmp_path / "next")
    after, within, following = (read_state(tmp_path / n) for n in ("after", "within", "next"))
    assert after == within != following


def test_where_a_replay_differs_episodes_are_whole_and_that_is_said_once(
    model_folder, tmp_path, caplog
):
    with caplog.at_level(logging.INFO):
        train(lock(model_folder, **{"env.clock": True, "train.steps": 6}), tmp_path / "run")
    assert caplog.text.count("went another way") == 1
    added = [line["adaptive"] for line in lines(tmp_path / "run/metrics.jsonl")]
    assert read_state(tmp_path / "run/checkpoints/step-00000006").unrepeatable == ("",)
    assert added[-1]["replays"] > added[-1]["branches"] == 0


def test_a_replay_has_the_gradient_of_plain_transformers_at_todays_weights(lock_run, model_folder):
    """And a branch has none before the turn where it parts."""
    stored = list(EpisodeStore.of_run(lock_run))
    groups = [
        [e for e in stored if e.group_id == r.group_id] for r in stored if r.source == "replay"
    ]
    group = next(g for g in groups if g[0].shared_turns and len({e.reward for e in g}) > 1)
    with Learner(lock(model_folder, **{"model.name": lock_run / "model"})) as learner:
        batch, _ = learner.make_batch([group])
        for sample in batch:
            before = np.less(sample.episode.token_turns, group[0].shared_turns)
            assert not sample.advantage[before].any()
            assert sample.advantage[~before].all()
        policy, replay = learner._policy, group[-1]
        learner.forward_backward([TrainingSample(replay, 1.0, 1.0)], ppo_loss)
        found = tiny.gradients(policy)
        logprobs = tiny.plain_logprobs(policy, replay.sessions[0])[0]
        assert (logprobs - tiny.recorded_logprobs(replay.sessions[0])).abs().max() > 0.01
        (-logprobs.sum()).backward()
        tiny.assert_same_gradients(found, tiny.gradients(policy))


def test_without_it_groups_are_fixed_and_each_is_used_once(model_folder, tmp_path):
    train(lock(model_folder, **{"rollout.adaptive": False, "train.steps": 2}), tmp_path / "run")
    episodes = list(EpisodeStore.of_run(tmp_path / "run"))
    assert [episode.source for episode in episodes] == ["fresh"] * (2 * 3 * 8)
    assert not list((tmp_path / "run/checkpoints").rglob("adaptive.json"))


def test_the_default_rate_falls_with_the_step_and_with_the_share_of_useful_groups(model_folder):
    def groups(useful):
        rewards = [(1.0, 0.0) if n < useful else (0.0, 0.0) for n in range(4)]
        return [[replace(tried(x), group_id=str(n)) for x in own] for n, own in enumerate(rewards)]

    settings = {"train.learning_rate": None, "rollout.groups_per_step": 4}
    with Learner(lock(model_folder, **settings)) as learner:
        rates = []
        for useful in (4, 1, 0):
            learner.make_batch(groups(useful))
            rates += [learner.default_rate(20), learner.default_rate(80)]
    assert rates == pytest.approx([5e-4, 2.5e-4, 2.5e-4, 1.25e-4, 2.5e-4, 1.25e-4])


@pytest.mark.parametrize(("rank", "rate"), [(8, 5e-5), (0, 5e-6)])
def test_the_default_rate_follows_the_size_of_the_weights(model_folder, tmp_path, rank, rate):
    weights = load_file(
        path := shutil.copytree(model_folder(), tmp_path / "m") / "model.safetensors"
    )
    small = {n: w.sign() * 0.018 if "_proj" in n else w for n, w in weights.items()}
    save_file(small, path, {"format": "pt"})
    settings = {"model.name": path.parent, "model.lora_rank": rank, "train.learning_rate": None}
    with Learner(lock(model_folder, **settings)) as learner:
        assert learner.default_rate(1) == pytest.approx(rate)


def test_a_game_whose_roles_share_one_prize_is_not_flat():
    def play(prompt, member):
        parts = {"first": float(member % 2), "second": float(1 - member % 2)}
        return replace(tried(1.0), step_rewards=(parts,), roles={"one": {"first": 1.0}})

    steps = Steps(ROWS)
    assert [steps.take(play, (0,))[0].size for _ in range(2)] == [8, 8]
