"""What the policy caused is a failure, and what it did not cause is left out and shown."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import commands
import httpx
import numpy as np
import pytest
import tiny
from agent_playing import HELLO, Clients, Dictated, play_agents, task
from hypothesis import given
from hypothesis import strategies as st
from playing import Adding, Says, play, play_group, rollout_setup

from rolltree import InputError, Learner, RunError, compare, evaluate, load_config, train
from rolltree.envs import Observation
from rolltree.episodes import EpisodeStore
from rolltree.rollout.faults import unfinished_last
from rolltree.runs.best import best_step

ROWS = [{"prompt": f"question {n}", "answer": "5"} for n in range(100)]


def number_in(prompt):
    return int(prompt.split()[-1])


def asks(base_url, api_key, text="Hello."):
    return Clients(base_url, api_key).say([{"role": "user", "content": text}])["content"]


@pytest.fixture
def config(model_folder):
    base = {"model.name": model_folder(), "rollout.max_new_tokens": 3, "env.data": ROWS}
    return lambda more: load_config("agent" if "env.function" in more else "qa", base | more)


def solving(count, total=100):
    """An agent that picks a wrong tool, and raises, from the task of that number on."""

    def agent(prompt, base_url, api_key):
        asks(base_url, api_key)
        return {n: "5" if n < count else "6" for n in range(total)}[number_in(prompt)]

    return {"env.function": agent, "env.expert": lambda: "5", "env.reward": "number"}


def test_an_agent_that_raises_on_31_of_100_tasks_scores_69(config, tmp_path):
    metrics = evaluate(config(solving(69, 69)), tmp_path, policy="scripted")
    assert (metrics["success_rate"], metrics["scored"], metrics["crashes"]) == (0.69, 100, 31)
    assert "KeyError" in metrics["first_crash"]


def test_a_crash_is_trained_as_the_worst_of_its_group(config):
    tickets = iter(range(8))

    def agent(base_url, api_key):
        ticket = next(tickets)
        for _ in range(9 if ticket == 2 else 1):
            asks(base_url, api_key)
        return None, [1, -1, "at max_turns", "crash"][ticket] + 0

    settings = {"env.function": agent, "rollout.group_size": 4, "rollout.max_turns": 2}
    with Learner(config(settings)) as learner:
        (group,) = learner.rollout(ROWS[:1])
        batch, _ = learner.make_batch([group])
    assert sorted(episode.reward for episode in group) == [-1, -1, -1, 1]
    at_first_token = sorted(np.ravel(sample.advantage)[0] for sample in batch)
    assert at_first_token == pytest.approx([-0.5] * 3 + [1.5], 1e-5)


def test_evaluations_are_compared_over_the_tasks_that_crashed_too(config, tmp_path):
    few = {"env.data": ROWS[:20]}
    evaluate(config(solving(10) | few), tmp_path / "ten", policy="scripted")
    evaluate(config(solving(1, 1) | few), tmp_path / "one", policy="scripted")
    change = compare(tmp_path / "ten", tmp_path / "one")
    assert (change["tasks"], change["verdict"]) == (20, "worse")
    assert change["success_rate"]["difference"] == pytest.approx(-0.45)


@pytest.mark.parametrize("by", ["mean_reward", "success_rate"])
def test_the_best_evaluation_is_ranked_over_all_its_episodes(by):
    def scored(reward, success, errors=0, lowest=-1):
        plain = dict(episodes=20, errors=errors, skipped=0, lowest_finished_reward=lowest)
        return plain | dict(mean_reward=reward, success_rate=success)

    lost, crashed = scored(1, 1, errors=19, lowest=1), scored(0, 0, lowest=None)
    assert best_step({0: scored(-0.5, 0.25), 1: lost, 2: crashed}, by) == 0


def test_in_an_evaluation_a_crash_earns_no_more_than_a_wrong_answer(config, tmp_path):
    def agent(prompt, base_url, api_key):
        asks(base_url, api_key)
        return None, [1, -1][number_in(prompt)]

    settings = {"env.function": agent, "env.expert": lambda: "5", "env.data": ROWS[:4]}
    assert evaluate(config(settings), tmp_path, policy="scripted")["mean_reward"] == -0.5


@given(st.lists(st.tuples(st.floats(-9, 9), st.booleans()), min_size=1))
def test_no_unfinished_episode_outranks_a_finished_one(outcomes):
    group = [
        tiny.episode(
            reward, step_rewards=({"paid": reward},), counts={"unfinished": 1} if cut else {}
        )
        for reward, cut in outcomes
    ]
    ranked = unfinished_last(group)
    finished = [reward for reward, cut in outcomes if not cut]
    assert [e.reward for e in ranked if not e.counts] == finished
    assert all(e.reward <= worst for e in ranked if e.counts for worst in finished)
    assert all(sum(e.reward_parts.values()) == pytest.approx(e.reward) for e in ranked)


def test_stalling_to_max_turns_does_not_beat_losing_but_surviving_may():
    class Game(Adding):
        async def step(self, action):
            lost = isinstance(action, str)
            return Observation("", {"paid": -1 if lost else action.arguments["n"]}, terminated=lost)

    setup = rollout_setup(Game, max_turns=2)
    turns = ("I give up.", 'add {"n": 0}', 'add {"n": 1}')
    group = unfinished_last([play(setup, Says(turn)) for turn in turns])
    assert [episode.reward for episode in group] == [-1, -1, 2]


@pytest.mark.parametrize(
    ("error", "reward"),
    [
        (KeyError("no such order"), 0),
        (RuntimeError("unknown tool"), 0),
        (ValueError("cannot read 'connection refused'"), 0),
        (ConnectionRefusedError(), None),
        (httpx.ConnectError("no route"), None),
        (RuntimeError("503 Service Unavailable"), None),
        (MemoryError(), None),
    ],
)
def test_a_tool_that_raises_is_the_policys_fault_unless_what_it_needs_is_down(error, reward):
    class Raises(Adding):
        def result(self):
            raise error

    def agent(base_url, api_key):
        asks(base_url, api_key)
        raise error

    stepped = play(rollout_setup(Raises), Says('add {"n": 1}'))
    (played,) = play_agents(Dictated("5"), env={"function": agent})
    assert [(e.reward, e.finish_reason) for e in (stepped, played)] == [(reward, "error")] * 2


@pytest.mark.parametrize(("replies", "rewards"), [("7x", [7, 0]), ("xy", [None, None])])
def test_a_reply_that_a_working_grader_cannot_read_earns_0(replies, rewards):
    class Each(Says):
        async def act(self, turn_input):
            return await Says(replies[int(turn_input.episode_id[-1])]).act(turn_input)

    class Parses(Adding):
        async def step(self, action):
            return Observation("", {"number": int(action)}, terminated=True)

    assert [e.reward for e in play_group(rollout_setup(Parses), Each(), 2)] == rewards


def flaky(prompts, **_):
    if any(number_in(prompt) >= 19 for prompt in prompts):
        raise ConnectionError("the grader is down")
    return [1.0] * len(prompts)


def test_a_grader_that_is_down_is_left_out_and_every_score_says_so(config, tmp_path, capsys):
    data = commands.write_lines(tmp_path / "tasks.jsonl", ROWS[:50])
    (tmp_path / "run.toml").write_text(config({"env.data": data}).to_toml())
    settings = commands.sets({"env.reward": f"{__file__}:flaky"})
    for name in "ab":
        arguments = ("--policy=scripted", "--out", tmp_path / name, *settings)
        shown = commands.run(capsys, "eval", tmp_path / "run.toml", *arguments)
    assert "19 of 50 scored" in shown.out
    assert "31 episodes failed, and are left out" in shown.err
    assert "paired on 19 of 50 tasks" in commands.run(capsys, "compare", *tmp_path.glob("[ab]")).out


def test_a_run_in_which_every_episode_crashes_stops(config, tmp_path):
    def agent(base_url, api_key):
        Clients(base_url, api_key).chat(max_tokens=1).no_such_field()

    settings = {"env.function": agent, "rollout.group_size": 2, "eval.episodes": 0}
    with pytest.raises(RunError, match=r"every episode crashed in 3 steps.*no_such_field"):
        train(config(settings), tmp_path)
    assert {episode.reward for episode in EpisodeStore.of_run(tmp_path)} == {0}


@pytest.mark.parametrize(
    ("result", "reward"), [(42, "number"), (42, None), (1, "exact"), ({"answer": 42}, "number")]
)
def test_a_number_that_may_be_the_reply_is_not_paid_as_the_reward(result, reward):
    def agent(base_url, api_key):
        asks(base_url, api_key)
        return result

    with pytest.raises(InputError, match="may be its reply or its reward"):
        play_agents(Dictated("5"), env={"function": agent, "reward": reward})


def test_a_client_that_times_out_and_retries_without_end_runs_out_of_turns():
    stop = threading.Event()

    class Never(Dictated):
        async def generate(self, request):
            await asyncio.Event().wait()

    def agent(base_url, api_key):
        while not stop.is_set():
            try:
                Clients(base_url, api_key).post(
                    "/chat/completions", {"messages": HELLO}, timeout=0.2
                )
            except httpx.TimeoutException:
                continue
            stop.wait(0.05)

    (episode,) = play_agents(Never(), env={"function": agent}, max_turns=3, tool_seconds=1)
    stop.set()
    assert "has had its 3 turns" in episode.error


def test_requests_at_once_past_max_turns_end_as_requests_in_turn_do():
    def result(threads):
        def agent(base_url, api_key):
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda n: asks(base_url, api_key, f"Part {n}"), range(12)))

        (episode,) = play_agents(Dictated("5"), env={"function": agent}, max_turns=8, given=task())
        return episode.reward, episode.finish_reason, len(episode.turns)

    assert result(12) == result(1) == (0, "max_turns", 8)


def test_a_game_is_played_to_its_own_limit_of_turns():
    long = rollout_setup(type("Long", (Adding,), {"max_turns": 40}))
    capped = replace(long, rollout=long.rollout.model_copy(update={"max_turns": 3}))
    turns = [
        len(play(s, Says('add {"n": 1}')).turns) for s in (long, capped, rollout_setup(Adding))
    ]
    assert turns == [40, 3, 32]
