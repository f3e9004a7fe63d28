"""Quantiser steps and the peak error that go with a target error."""

from collections.abc import Callable
from functools import partial

import numpy as np

from rolltree.actions.basis import Basis, dct_matrix
from rolltree.actions.chunks import Floats

_FAST_STEP = 0.1
# FAST's error is the same on new episodes, and that of a fitted tokenizer a little higher.
_HELD_OUT_MARGIN = 0.9
# Chunks that happen to lie on FAST's grid must not ask for an error of 0.
_LEAST_RMSE = 0.002


def rms(errors: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def _rounding_errors(spectra: Floats, step: float) -> Floats:
    return np.rint(spectra / step) * step - spectra


def default_rmse(chunks: Floats) -> float:
    """Just under the error of FAST at its published scale, which policies are known to bear."""
    errors = _rounding_errors(dct_matrix(chunks.shape[1]) @ chunks, _FAST_STEP)
    return max(_HELD_OUT_MARGIN * rms(errors), _LEAST_RMSE)


def _largest_step(fits: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(12):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def plain_rounding(chunks: Floats, target_rmse: float) -> tuple[float, float]:
    """The step at which rounding the DCT has this error, and a high peak error of that rounding."""
    cosines = dct_matrix(chunks.shape[1])
    spectra = cosines @ chunks

    errors = partial(_rounding_errors, spectra)
    step = _largest_step(lambda s: rms(errors(s)) <= target_rmse, target_rmse, 32 * target_rmse)
    return step, float(np.quantile(np.abs(cosines.T @ errors(step)).max(axis=(1, 2)), 0.99))


def estimate_steps(
    chunks: Floats, basis: Basis, target_rmse: float, max_error: float
) -> tuple[float, float]:
    """A first guess at the step, and the largest at which patches stay rare.

    Rounding with a dead zone stands in for the search, which needs a dictionary first.
    """
    coefficients = basis.analyse(chunks)

    def rounded(step: float) -> Floats:
        return np.sign(coefficients) * np.floor(np.abs(coefficients) / step + 0.38) * step

    def few_patches(step: float) -> bool:
        misses = np.abs(basis.synthesise(rounded(step)) - chunks) > max_error
        return bool(misses.sum() <= 0.5 * len(chunks))

    # A step above the cap would need a patch on most values of any chunk unlike the fitted ones.
    ceiling = _largest_step(few_patches, max_error / 16, max_error)
    guess = _largest_step(
        lambda step: rms(rounded(step) - coefficients) <= target_rmse, target_rmse, 32 * target_rmse
    )
    return min(guess, ceiling), ceiling


def refine_step(
    error_at: Callable[[float], float], step: float, ceiling: float, target_rmse: float
) -> float:
    """A step whose measured error is just under the target, or the ceiling."""
    best = None
    for _ in range(6):
        ratio = error_at(step) / target_rmse
        if ratio <= 1:
            best = max(step, best or step)
            if ratio > 0.97 or step >= ceiling:
                break
        # The error grows a little more slowly than the step.
        step = min(ceiling, step * (0.985 / max(ratio, 0.5)) ** 1.25)
    while best is None:
        best, step = (step if error_at(step) <= target_rmse else None), 0.8 * step
    return best
