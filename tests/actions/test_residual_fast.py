from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.fft import dct, idct

from rolltree.actions import ActionDecodeError, ActionRangeError, ResidualFASTActionProcessor
from rolltree.errors import InputError


def actions_of(integers):
    return idct(np.asarray(integers) / 10, axis=-2, norm="ortho")


def integers_of(actions):
    return np.rint(dct(actions, axis=-2, norm="ortho") * 10)


@given(
    arrays(
        np.int64,
        array_shapes(min_dims=3, max_dims=3, max_side=24),
        elements=st.integers(-70, 70) | st.integers(-(10**9), 10**9),
        fill=st.just(0) | st.integers(-3, 3),
    )
)
def test_any_coefficients_within_a_billion_come_back_exactly(residual, integers):
    _, horizon, dim = integers.shape
    decoded = residual.decode(residual(actions_of(integers)), time_horizon=horizon, action_dim=dim)
    np.testing.assert_array_equal(integers_of(decoded), integers)


@given(st.integers(10**9 + 1, 10**30), st.sampled_from([-1, 1]), st.integers(0, 35))
def test_a_coefficient_past_a_billion_is_a_range_error(residual, size, sign, place):
    integers = np.zeros(36)
    integers[place] = sign * size
    with pytest.raises(ActionRangeError, match="range"):
        residual(actions_of(integers.reshape(12, 3)))


def test_values_that_would_be_white_space_or_surrogates_survive():
    integers = np.zeros((4, 8, 2))
    integers[:, 0, 0] = -32
    fitted = ResidualFASTActionProcessor.fit(actions_of(integers))
    integers[1:, 3, 1] = 56_000, -23, 560_000
    np.testing.assert_array_equal(
        integers_of(fitted.decode(fitted(actions_of(integers)))), integers
    )


def test_the_intent_alone_is_the_low_frequencies(residual, motion):
    chunks = motion(20, seed=1)
    low = integers_of(chunks)
    low[:, 5:] = 0
    rows = residual(chunks)
    intents = [ids[: ids.index(residual.residual_id)] for ids in rows]
    for tokens in (rows, intents):
        np.testing.assert_allclose(
            residual.decode(tokens, intent_only=True), actions_of(low), atol=1e-12
        )
    with pytest.raises(ActionDecodeError, match="intent_only"):
        residual.decode(intents)


def test_every_cut_or_lengthened_chunk_is_an_error(residual, motion):
    first, ids = residual(motion(2, seed=1) * 100)
    broken = [ids[:end] for end in range(len(ids))] + [[*ids, token] for token in range(256)]
    for tokens in [*broken, ids[1:], ids + ids]:
        with pytest.raises(ActionDecodeError, match="chunk 1"):
            residual.decode([first, tokens])


@given(st.integers(0, 99), st.integers(0, 255))
def test_a_swapped_token_is_an_error_or_another_legal_chunk(residual, motion, place, token):
    [ids] = residual(motion(1, seed=4))
    ids[place % len(ids)] = token
    legal = all(token in residual.allowed_next(ids[:end]) for end, token in enumerate(ids))
    if legal and not len(residual.allowed_next(ids)):
        assert residual.decode([ids]).any()
    else:
        with pytest.raises(ActionDecodeError):
            residual.decode([ids])


def test_two_horizons_on_one_object_from_two_threads(motion):
    data = {horizon: motion(30, horizon) for horizon in (10, 20)}
    fitted = ResidualFASTActionProcessor.fit([*data[10], *data[20]], vocab_size=128)

    def exact(horizon):
        decoded = fitted.decode(fitted(data[horizon]), time_horizon=horizon)
        return np.array_equal(integers_of(decoded), integers_of(data[horizon]))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(exact, [10, 20] * 20))
    assert fitted([data[10][0], data[20][0]]) == fitted(data[10][0]) + fitted(data[20][0])
    with pytest.raises(InputError, match="time_horizon"):
        fitted.decode(fitted(data[10]))


def test_settings_and_ids_survive_saving(tmp_path, motion):
    fitted = ResidualFASTActionProcessor.fit(motion(50), scale=20, k_intent=3)
    fitted.save_pretrained(tmp_path)
    loaded = ResidualFASTActionProcessor.from_pretrained(tmp_path)
    assert (loaded.scale, loaded.k_intent, loaded.vocab_size) == (20, 3, 1024)
    assert loaded(motion(9, seed=1)) == fitted(motion(9, seed=1))
    with pytest.raises(ActionDecodeError, match="intent has 9 coefficients, not 15"):
        loaded.decode(fitted(motion(1)), k_intent=5)


def test_merges_shorten_new_chunks(residual, motion):
    fewest = ResidualFASTActionProcessor.fit(motion(400), vocab_size=64)
    new = motion(50, seed=1)
    assert sum(map(len, residual(new))) < 0.7 * sum(map(len, fewest(new)))
