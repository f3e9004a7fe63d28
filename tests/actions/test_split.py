import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltree.actions import cut_chunks
from rolltree.actions.split import split_episodes
from rolltree.datasets.robot import Recording, Trajectory
from rolltree.errors import InputError


def recording(values):
    return Recording(tuple(Trajectory("", np.full((4, 1), float(v)), ("a",)) for v in values))


@given(st.lists(st.integers(0, 12), max_size=6), st.integers(1, 5), st.none() | st.integers(1, 9))
def test_chunks_never_cross_episodes(lengths, horizon, most):
    episodes = [100.0 * i + np.arange(n)[:, None] for i, n in enumerate([5, *lengths])]
    windows = [e[s : s + horizon].tolist() for e in episodes for s in range(len(e) - horizon + 1)]
    chunks = cut_chunks(episodes, horizon, most=most).tolist()
    assert chunks == [window for window in windows if window in chunks]
    assert len(chunks) == min(len(windows), most or len(windows))


def test_episodes_all_too_short_are_an_error():
    with pytest.raises(InputError, match="the longest has 4"):
        split_episodes(recording([1, 2]), 5)


@pytest.mark.parametrize(
    ("values", "held_out"), [([7], []), ([1, 2], [2]), (range(10), [4, 9]), ([1, 2, 2], [2, 2])]
)
def test_whole_episodes_are_held_out_with_their_copies(values, held_out):
    split = split_episodes(recording(values), 2)
    assert [episode[0, 0] for episode in split.held_out] == held_out
    assert len(split.fitting) == len(values) - len(held_out)
