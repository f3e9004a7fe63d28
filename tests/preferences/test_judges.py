import asyncio
import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from rolltree.errors import InputError, RunError
from rolltree.preferences import evaluate_judge

LABELS = ["failure", "suboptimal", "successful"]


def table(tasks, rewards, scores):
    rows = zip(tasks, rewards, scores, strict=True)
    return [{"task": str(task), "reward": reward, "judge": score} for task, reward, score in rows]


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 8), st.integers(-2, 2)), max_size=30),
    st.integers(0, 3),
)
def test_counts_equal_brute_force_and_tau_equals_scipys(drawn, margin):
    signs = [
        (a[0], np.sign(a[2] - b[2]))
        for a, b in itertools.permutations(drawn, 2)
        if a[0] == b[0] and 0 < a[1] - b[1] >= margin
    ]
    assume(signs)
    report = evaluate_judge(table(*zip(*drawn, strict=True)), "judge", margin=margin)
    counts = Counter(signs)
    assert set(report.by_task) == {task for task, _ in signs}
    for task, found in report.by_task.items():
        assert [found.correct, found.tied, found.wrong] == [counts[task, s] for s in (1, 0, -1)]
        tau = stats.kendalltau(*zip(*(row[1:] for row in drawn if row[0] == task), strict=True))[0]
        assert found.kendall_tau == (None if math.isnan(tau) else pytest.approx(tau))
        assert 0 <= found.accuracy_interval[0] <= found.accuracy <= found.accuracy_interval[1] <= 1
    assert report.overall.accuracy == pytest.approx(np.mean([(s + 1) / 2 for _, s in signs]))
    assert sum(gap.pairs for gap in report.by_gap.values()) == len(signs)


def test_accuracy_by_gap_worked_out_on_paper():
    scores = zip(LABELS, [1, 0, 1], strict=True)
    report = evaluate_judge([{"task": "t", "quality_label": q, "s": s} for q, s in scores], "s")
    found = {gap: (a.correct, a.tied, a.wrong) for gap, a in report.by_gap.items()}
    assert found == {"1": (1, 0, 1), "2": (0, 1, 0)}


def test_the_interval_matches_a_bootstrap_of_trajectories_not_of_pairs():
    rng = np.random.default_rng(0)
    good, bad = rng.normal(1, 1, 80), rng.normal(0, 1, 80)
    overall = evaluate_judge(table("t" * 160, [1] * 80 + [0] * 80, [*good, *bad]), "judge").overall
    expected = stats.bootstrap(
        (good, bad), lambda g, b: (g[:, None] > b).mean(), n_resamples=2000, random_state=rng
    ).confidence_interval
    assert overall.accuracy_interval == pytest.approx(tuple(expected), abs=0.012)


@pytest.mark.parametrize(("tasks", "each"), [(1, 15), (10, 3), (40, 1)])
def test_intervals_cover_the_true_accuracy(tasks, each):
    rng, truth, covered = np.random.default_rng(1), stats.norm.cdf(1 / math.sqrt(2)), 0
    rewards, names = np.tile([0, 1], tasks * each), np.repeat(range(tasks), 2 * each)
    for _ in range(200):
        report = evaluate_judge(table(names, rewards, rng.normal(rewards)), "judge")
        low, high = report.overall.accuracy_interval
        covered += low <= truth <= high
        assert high - low < 0.5
    assert covered >= 184


def test_a_perfect_judge_on_few_trajectories_is_not_certain():
    overall = evaluate_judge(table("tttttt", [0, 1] * 3, [0, 1] * 3), "judge").overall
    assert (overall.accuracy, overall.kendall_tau) == (1, 1)
    assert overall.accuracy_interval[0] < 0.5


def test_functions_sync_and_async_agree_with_the_column():
    rows = table("tttt", [0, 1, 2, 3], [0.5, None, 0.2, 0.9])

    async def slow(row):
        await asyncio.sleep(0.01 / (1 + row["reward"]))
        return row["judge"]

    async def as_in_a_notebook():
        return evaluate_judge(rows, slow)

    report = evaluate_judge(rows, "judge")
    assert report.skipped == {"no score from the judge": 1}
    assert report == evaluate_judge(rows, lambda row: row["judge"]) == evaluate_judge(rows, slow)
    assert report == asyncio.run(as_in_a_notebook())


@pytest.mark.parametrize(
    ("judge", "error", "cause"),
    [
        ("judge", InputError, '"nan" on row index 1'),
        ("jugde", InputError, "Did you mean judge"),
        (lambda row: row["judge"], RunError, "row index 1.*returned nan"),
        (lambda row: 1 / row["reward"], RunError, "row index 0.*ZeroDivisionError"),
        (lambda row: None, InputError, "Skipped 2: no score from the judge"),
    ],
)
def test_a_failed_judge_is_never_a_score(judge, error, cause):
    with pytest.raises(error, match=cause):
        evaluate_judge(table("tt", [0, 1], [0.5, math.nan]), judge)
