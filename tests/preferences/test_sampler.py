import itertools
import math
import pickle
import tracemalloc
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from rolltree.episodes import Episode, EpisodeStore, FinishReason
from rolltree.errors import InputError
from rolltree.preferences import QualityPreferenceSampler as Sampler

RANKS = {"failure": 0, " FAILED": 0, "Sub-optimal": 1, " success ": 2, "Successful": 2, None: None}


def labelled(*labels, task="t"):
    return [{"task": task, "quality_label": label} for label in labels]


def scored(*scores, task="t"):
    return [{"task": task, "partial_success": score} for score in scores]


def indices(sampler):
    return sorted((pair["chosen_traj_idx"], pair["rejected_traj_idx"]) for pair in sampler)


def assert_equals_brute_force(rows, qualities, least_gap=0, **options):
    expected = [
        (i, j)
        for (i, a), (j, b) in itertools.permutations(enumerate(qualities), 2)
        if rows[i]["task"] == rows[j]["task"] and None not in (a, b) and 0 < a - b >= least_gap
    ]
    if not expected:
        with pytest.raises(InputError, match="no pairs"):
            Sampler(rows, **options)
        return
    sampler = Sampler(rows, **options)
    assert indices(sampler) == expected
    assert [sampler[i] for i in range(len(sampler))] == list(sampler)
    assert all(pair["task"] == rows[pair["chosen_traj_idx"]]["task"] for pair in sampler)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(list(RANKS))), max_size=30))
def test_pairs_by_label_equal_brute_force(drawn):
    rows = [{"task": task, "quality_label": label} for task, label in drawn]
    assert_equals_brute_force(rows, [RANKS[label] for _, label in drawn])


scores = st.none() | st.floats(0, 1) | st.integers(0, 200).map(lambda n: n / 200)


@given(
    st.lists(st.tuples(st.sampled_from("ab"), scores), max_size=30),
    st.sampled_from(["0", "0.01", "0.2", "0.255"]),
)
def test_pairs_by_score_equal_brute_force(drawn, margin):
    rows = [{"task": task, "partial_success": score} for task, score in drawn]
    exact = [None if score is None else Decimal(f"{score:.2f}") for _, score in drawn]
    assert_equals_brute_force(rows, exact, Decimal(margin), margin=float(margin))


def test_a_pair_names_its_qualities():
    assert list(Sampler(labelled("FAILED", " success "))) == [
        {
            "task": "t",
            "chosen_traj_idx": 1,
            "rejected_traj_idx": 0,
            "chosen_quality": "successful",
            "rejected_quality": "failure",
        }
    ]
    (pair,) = Sampler(scored("30%", "0,104"))
    assert (pair["chosen_partial_success"], pair["rejected_partial_success"]) == (0.3, 0.1)
    assert indices(Sampler(scored(0.1, 0.3), margin=0.2)) == [(1, 0)]


TWO_TASKS = scored(0.1, 0.2, 0.3, 0.4, task="six pairs") + scored(0, 1, task="one pair")


@pytest.mark.parametrize("wanted", [2, 5])
def test_every_subset_is_equally_likely(wanted):
    seen = Counter(tuple(indices(Sampler(TWO_TASKS, None, wanted, seed))) for seed in range(800))
    assert len(seen) == math.comb(7, wanted)
    assert chisquare(list(seen.values())).pvalue > 0.001


def test_the_cap_for_each_task_applies_before_the_overall_cap():
    # Two of the six survive beside the lone pair, which so gets a third of the draws.
    seen = Counter(indices(Sampler(TWO_TASKS, 2, 1, seed))[0] for seed in range(900))
    assert chisquare([seen[pair] for pair in sorted(seen)], [100] * 6 + [300]).pvalue > 0.001


@given(
    st.lists(st.integers(2, 7), min_size=1, max_size=5),
    st.none() | st.integers(1, 12),
    st.none() | st.integers(1, 40),
    st.booleans(),
)
def test_caps_give_as_many_distinct_pairs_as_they_allow(sizes, per_task, most, balance):
    rows = [row for t, n in enumerate(sizes) for row in scored(*range(n), task=str(t))]
    limits = [min(math.comb(n, 2), per_task or 99) for n in sizes]
    if balance and not most:
        limits = [min(limits)] * len(limits)
    sampler, again = (Sampler(rows, per_task, most, -3, balance_tasks=balance) for _ in range(2))
    assert list(sampler) == list(again)
    assert len(set(indices(sampler))) == len(sampler) == min(sum(limits), most or 999)
    assert set(indices(sampler)) <= set(indices(Sampler(rows)))
    counts = Counter(int(pair["task"]) for pair in sampler)
    for task, limit in enumerate(limits):
        assert counts[task] <= limit
        assert not balance or counts[task] >= min(limit, max(counts.values()) - 1)


def test_ten_of_25_million_pairs_are_drawn_without_building_the_rest():
    rows = labelled(*["successful", "failure"] * 5000)
    tracemalloc.start()
    every, ten = Sampler(rows), list(Sampler(rows, max_comparisons=10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(every), len(ten)) == (25_000_000, 10)
    assert every[-1]["chosen_traj_idx"] == 9998
    assert peak < 10e6


def test_the_mode_does_not_depend_on_the_first_row():
    rows = [{**row, "quality_label": "failure"} for row in scored(None, 0.2, 0.9)]
    assert indices(Sampler(rows)) == [(2, 1)]
    assert indices(Sampler(rows[::-1])) == [(0, 1)]
    assert Sampler(rows).summary()["skipped"] == {"no partial_success": 1}


def test_only_robots_pair_unless_asked():
    rows = labelled("success", "fail", "fail")
    rows = [{**row, "is_robot": flag} for row, flag in zip(rows, [True, "FALSE", 1], strict=True)]
    assert indices(Sampler(rows)) == [(0, 2)]
    assert indices(Sampler(rows, robot_only=False)) == [(0, 1), (0, 2)]


def test_the_users_own_order_and_columns():
    rows = [{"Aufgabe": 7, "Note": grade} for grade in ("b+", "B", "B-")]
    columns = {"task": "aufgabe", "quality_label": "Note"}
    sampler = Sampler(rows, order=["B-", "B", "B+"], columns=columns)
    assert indices(sampler) == [(0, 1), (0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (labelled("success", "meh"), '"meh" on row index 1'),
        (labelled("success", ["fail"]), "row index 1.*single value"),
        (scored(0.5, math.nan, 1, math.inf), '"nan" on row index 1, "inf" on row index 3'),
        (scored("0.5", "NaN"), '"NaN" on row index 1'),
        (scored(0.5, "about 1"), "row index 1"),
        (scored(0.5, 80), '"0.5" on row index 0, but "80" on row index 1'),
        (scored(1, 80), "mix scales"),
        (scored(-1, 0), "from 0 to 100"),
        (scored(0.501, 0.499), "the same partial_success"),
        (scored(0) + scored(1, task="u"), "no task has more than one"),
        (scored(None, ""), "Skipped 2: no partial_success"),
        ([{"task": "t", "grade": 1}], 'found "task", "grade"'),
        ([{"tsk": "t", "reward": 1}], "Did you mean tsk"),
        ([], "no rows"),
    ],
)
def test_bad_input_says_where_and_why(rows, cause):
    with pytest.raises(InputError, match=cause):
        Sampler(rows)


def test_a_declared_scale_settles_the_doubt():
    assert indices(Sampler(scored(0.5, 80), max_score=100)) == [(1, 0)]
    with pytest.raises(InputError, match="without a % sign"):
        Sampler(scored("75%", 50), max_score=100)


@pytest.mark.parametrize("by", ["task", "trajectory"])
def test_splits_share_nothing_and_keep_the_rows_numbers(by):
    rows = [row for task in "abcd" for row in scored(*range(10), task=task)]
    train, test = Sampler(rows, seed=1).split(0.25, by)
    used = [set(itertools.chain(*indices(side))) for side in (train, test)]
    assert not used[0] & used[1]
    assert test.summary()["trajectories"] == 10
    assert by != "task" or not {p["task"] for p in train} & {p["task"] for p in test}
    assert indices(test) == [pair for pair in indices(Sampler(rows)) if set(pair) <= used[1]]


def test_it_works_in_a_data_loader_and_gives_whole_rows(tmp_path):
    from torch.utils.data import DataLoader

    (tmp_path / "a.csv").write_text("task,quality_label,video\nt,fail,0.mp4\nt,success,1.mp4\n")
    sampler = pickle.loads(pickle.dumps(Sampler(tmp_path / "a.csv")))
    (batch,) = DataLoader(sampler, batch_size=4, shuffle=True, num_workers=1)
    assert (batch["task"], batch["chosen_traj_idx"].tolist()) == (["t"], [1])
    assert [row["video"] for row in sampler.trajectories(0)] == ["1.mp4", "0.mp4"]


def test_a_runs_episodes_pair_by_reward_within_their_group(tmp_path):
    store = EpisodeStore(tmp_path / "episodes")
    for step, rewards in enumerate([[0.1 + 0.2, 0.3, None], [-1.0, None, 5.0]]):
        episodes = [
            Episode(f"{step}-{i}", f"group {step}", (), reward, next(iter(FinishReason)))
            for i, reward in enumerate(rewards)
        ]
        store.append(episodes, step)
    sampler = Sampler(tmp_path)
    assert indices(sampler) == [(5, 3)]
    assert (sampler[0]["task"], sampler[0]["rejected_reward"]) == ("group 1", -1)
    assert [episode.episode_id for episode in sampler.trajectories(0)] == ["1-2", "1-0"]
    assert list(sampler.summary()["skipped"].values()) == [2]
