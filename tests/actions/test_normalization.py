import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rolltree.actions import Normalization


def test_percentiles_go_to_minus_one_and_one_and_nothing_is_clipped():
    scaling = Normalization.fit(np.arange(101.0)[:, None])
    np.testing.assert_allclose(scaling.apply(np.array([[1], [99], [113.7]])), [[-1], [1], [1.3]])


def test_joints_that_hardly_move_stay_bounded():
    frames = np.zeros((1000, 2))
    frames[:, 0], frames[500, 1] = 4.2, 0.3
    scaling = Normalization.fit(frames)
    assert np.abs(scaling.apply(frames)).max() == 1
    np.testing.assert_allclose(scaling.invert(scaling.apply(frames)), frames)


def test_one_glitch_does_not_coarsen_a_joint():
    frames = np.linspace(-1, 1, 1000)[:, None]
    frames[500] = 56_000
    assert Normalization.fit(frames).scale[0] < 1


@given(arrays(float, (150, 2), elements=st.floats(-1e6, 1e6)))
def test_any_frames_can_be_inverted(frames):
    scaling = Normalization.fit(frames)
    assert np.abs(scaling.apply(frames)).max() <= 1.001e6
    np.testing.assert_allclose(scaling.invert(scaling.apply(frames)), frames, atol=1e-8)
