"""A reward model under RL, on films of a square that has to slide 8 pixels to the right."""

from pathlib import Path

import numpy as np
import pytest
from tiny_judge import film

from rolltree.envs.grading.live_episode import LiveEpisode
from rolltree.episodes import Episode, FinishReason
from rolltree.errors import RunError
from rolltree.robot.reward import CheckedReward

FIXTURES = Path(__file__).parents[1] / "fixtures"
WON, LOST = film(8, row=4), film(0, row=4)
# The model was trained on no near miss.
NEAR = film(7, row=4)


@pytest.fixture
def reward():
    return CheckedReward(FIXTURES / "reward-model-2", seed=0)


def played(reward, *tries):
    """A group, from each try's film and its environment's verdict."""
    group = []
    for number, (frames, success) in enumerate(tries):
        with (live := LiveEpisode()).current():
            parts = {"time": -2.0, "reward_model": reward("slide right", list(frames), success)}
        ending = sum(parts.values()), FinishReason.TRUNCATED, success, (parts,)
        group.append(Episode(str(number), "group", (), *ending, extras=live.extras))
    return [group]


def chances(groups):
    assert not any(episode.extras for episode in groups[0])
    return [episode.reward + 2 for episode in groups[0]]


def test_a_failure_that_the_model_pays_is_unpaid_before_the_first_update(reward):
    groups = played(reward, (WON, True), (LOST, False), (NEAR, False))
    evaluated = chances(reward.review(groups, None))
    assert np.round(evaluated).tolist() == [1, 0, 1]
    [group] = reviewed = reward.review(groups, 1)
    assert chances(reviewed) == pytest.approx([1, 0, 0], abs=0.21)
    assert [e.counts for e in group] == [{"checked": 1}] * 2 + [{"checked": 1, "misjudged": 1}]
    assert chances(reward.review(played(reward, (NEAR, False)), None)) == evaluated[2:]


def test_later_steps_check_an_eighth_and_find_the_new_way_to_fail(reward, tmp_path):
    usual = [(WON, True), (LOST, False)] * 7
    reward.review(played(reward, *usual), 1)
    groups = played(reward, *usual, (NEAR, False), (NEAR, False))
    [group] = reviewed = reward.review(groups, 2)
    assert sum("checked" in episode.counts for episode in group) == 2
    assert chances(reviewed) == pytest.approx([1, 0] * 7 + [0, 0], abs=0.21)

    # A step that fails after its review leaves a checkpoint of the step before.
    reward.save(tmp_path, 1)
    (resumed := CheckedReward(FIXTURES / "reward-model-2", seed=0)).load(tmp_path)
    assert resumed.review(groups, 2) == reviewed


def test_without_verdicts_the_run_stops_once_most_pay_is_for_the_unknown(reward):
    known = reward.review(played(reward, (WON, None), (LOST, None), (NEAR, None)), 1)
    assert np.round(chances(known)).tolist() == [1, 0, 1]
    with pytest.raises(RunError, match="pays 2 of 3 episodes that look like no success"):
        reward.review(played(reward, (WON, None), (NEAR, None), (NEAR, None)), 2)


def test_the_run_stops_if_refitting_does_not_mend_the_model(reward, monkeypatch):
    monkeypatch.setattr("rolltree.robot.reward.refitted", lambda model, *_: model.with_own_head())
    groups = played(reward, *[(NEAR, False)] * 80)
    for step in (1, 2, 3):
        reward.review(groups, step)
    with pytest.raises(
        RunError, match="30 of the last 30 checked episodes that it paid had failed"
    ):
        reward.review(groups, 4)


def test_a_model_of_format_1_says_that_it_cannot_be_checked_without_verdicts(caplog):
    reward = CheckedReward(FIXTURES / "reward-model-1", seed=0)
    reward.review(played(reward, (NEAR, None)), 1)
    assert "nothing shows if it pays for failures" in caplog.text
