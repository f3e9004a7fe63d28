import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rolltree.actions import (
    ActionDecodeError,
    ActionRangeError,
    ActionTokenizer,
    IncompleteChunkWarning,
)
from rolltree.actions.sample import draw_sample
from rolltree.errors import InputError


def rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize(("target", "basis"), [(0.004, "learned"), (0.05, "dct")])
def test_new_chunks_come_back_near_the_named_error(motion, target, basis):
    fitted = ActionTokenizer.fit(motion(600), target_rmse=target, normalize=False, basis=basis)
    new = motion(300, seed=1)
    assert 0.8 * target < rms(fitted.decode(fitted.encode(new)) - new) < 1.1 * target


@given(arrays(float, (12, 3), elements=st.floats(-3, 3) | st.floats(-1e6, 1e6)))
def test_no_value_of_any_chunk_is_further_off_than_the_cap(tokenizer, chunk):
    decoded, complete = tokenizer.decode(tokenizer.encode(chunk), return_complete=True)
    assert complete.all()
    assert np.abs(decoded[0] - chunk).max() <= tokenizer.max_error


def test_a_cap_tighter_than_the_target_holds_on_noise(motion):
    fitted = ActionTokenizer.fit(motion(100), vocab_size=33, max_error=0.01, normalize=False)
    noise = np.random.default_rng(0).normal(size=(50, 12, 3))
    assert np.abs(fitted.decode(fitted.encode(noise)) - noise).max() <= 0.01


def test_a_value_past_the_range_is_refused(tokenizer):
    chunks = np.zeros((3, 12, 3))
    chunks[2, 4, 1] = 1e12
    with pytest.raises(ActionRangeError, match=r"chunk 2.*past the range"):
        tokenizer.encode(chunks)


@given(st.lists(st.integers(0, 255) | st.integers(0, 4), max_size=40))
def test_any_ids_decode_to_finite_actions_and_the_flag_agrees_with_the_sampler(tokenizer, ids):
    decoded, complete = tokenizer.decode([ids], return_complete=True)
    assert decoded.shape == (1, 12, 3)
    assert np.isfinite(decoded).all()
    legal = all(token in tokenizer.allowed_next(ids[:place]) for place, token in enumerate(ids))
    assert complete[0] == (legal and not len(tokenizer.allowed_next(ids)))


def test_prefixes_are_flagged_and_get_closer(tokenizer, motion):
    chunks = motion(60, seed=2)
    rows = tokenizer.encode(chunks)
    errors = []
    for share in (0, 0.5, 0.99):
        prefixes = [ids[: int(share * len(ids))] for ids in rows]
        decoded, complete = tokenizer.decode(prefixes, return_complete=True)
        assert not complete.any()
        errors.append(rms(decoded - chunks))
    assert errors[0] > 2 * errors[1] > 2 * errors[2]


def test_an_incomplete_chunk_warns_unless_the_flag_is_asked_for(tokenizer, motion):
    first, second = tokenizer.encode(motion(2))
    with pytest.warns(IncompleteChunkWarning, match="1 of 2 .* first chunk 1"):
        tokenizer.decode([first, second[:-1]])
    with warnings.catch_warnings(action="error"):
        _, complete = tokenizer.decode([first, [*second, 5]], return_complete=True)
    assert complete.tolist() == [True, False]


def test_the_search_finds_the_cheapest_of_all_parses():
    from rolltree.actions.search import TOKEN_PRICE

    rng = np.random.default_rng(0)
    fitted = ActionTokenizer.fit(rng.normal(0, 0.1, (300, 3, 1)), vocab_size=32, normalize=False)
    parses, unfinished = [], [[]]
    while unfinished:
        prefix = unfinished.pop()
        allowed = fitted.allowed_next(prefix).tolist()
        parses += [] if allowed else [prefix]
        unfinished += [[*prefix, token] for token in allowed if token not in (1, 2, 3)]
    outcomes, step = fitted.decode(parses), fitted._step
    prices = TOKEN_PRICE * step**2 * np.array([len(ids) for ids in parses])
    chunks = rng.normal(0, 0.1, (200, 3, 1))
    # The search does not try to end a phrase on a coefficient that rounds to zero.
    chunks = chunks[(np.abs(fitted._basis.analyse(chunks)) > step / 2).all(axis=1)]
    assert len(chunks) > 30
    for chunk, ids in zip(chunks, fitted.encode(chunks), strict=True):
        cost = ((fitted.decode(ids) - chunk) ** 2).sum() + TOKEN_PRICE * step**2 * len(ids)
        assert cost <= (((outcomes - chunk) ** 2).sum(axis=(1, 2)) + prices).min() + 1e-12


def test_errors_follow_each_joints_own_units(motion):
    units, origin = np.array([1000, 0.001, 1]), np.array([5000, -3, 0])
    fitted = ActionTokenizer.fit(motion(300) * units + origin, vocab_size=128)
    new = motion(100, seed=1) * units + origin
    errors = (fitted.decode(fitted.encode(new)) - new) / units
    assert (np.sqrt((errors**2).mean(axis=(0, 1))) < 0.05).all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 2), (30, 1, 4), (30, 6, 1)])
@pytest.mark.parametrize("spread", [0, 1])
def test_tiny_or_constant_data_can_be_fitted(shape, spread):
    chunks = 3 + spread * np.random.default_rng(0).normal(size=shape)
    fitted = ActionTokenizer.fit(chunks, vocab_size=64)
    for data in (chunks, chunks + 1):
        errors = (fitted.decode(fitted.encode(data)) - data) / fitted.normalization.scale
        assert np.abs(errors).max() <= fitted.max_error


def test_ids_depend_on_neither_the_batch_nor_the_process(tokenizer, motion):
    chunks = motion(20, seed=3)
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert [copy.encode(chunk.tolist())[0] for chunk in chunks] == tokenizer.encode(chunks)


def test_an_empty_batch_is_empty(tokenizer):
    assert tokenizer.encode(np.zeros((0, 12, 3))) == []
    assert tokenizer.decode([]).shape == (0, 12, 3)


@pytest.mark.parametrize("ids", [[[256]], [[-1]], [[1.5]], [["4"]], [[[4]]], "4", [None]])
def test_what_is_not_an_id_is_refused(tokenizer, ids):
    with pytest.raises(ActionDecodeError):
        tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_rmse": 0}, "target_rmse"),
        ({"target_rmse": float("nan")}, "target_rmse"),
        ({"max_error": -1}, "max_error"),
        ({"target_rmse": 1e-13}, "out of range"),
        ({"basis": "wavelet"}, "basis"),
    ],
)
def test_a_wrong_setting_is_named(motion, options, message):
    with pytest.raises(InputError, match=message):
        ActionTokenizer.fit(motion(5), **options)


def test_sampling_many_chunks_does_not_copy_them():
    frames = np.random.default_rng(0).normal(size=(300_029, 7)).astype(np.float32)
    chunks = np.lib.stride_tricks.sliding_window_view(frames, 30, axis=0).transpose(0, 2, 1)
    tracemalloc.start()
    draw_sample(chunks, normalize=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < chunks.size * 4
