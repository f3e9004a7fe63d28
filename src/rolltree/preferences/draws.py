"""Uniform draws from numbered pairs, at a cost that does not depend on how many there are."""

import numpy as np

from rolltree.errors import InputError
from rolltree.preferences.values import Ints

MAX_DRAWN = 50_000_000


def draw(
    sizes: Ints, per_task: int | None, overall: int | None, balance: bool, rng: np.random.Generator
) -> Ints | None:
    """Sorted numbers of pairs, where task t has the next `sizes[t]` numbers. None means all."""
    quotas = sizes if per_task is None else np.minimum(sizes, min(per_task, int(sizes.max())))
    if balance and overall is None:
        quotas = np.minimum(quotas, quotas[quotas > 0].min())
    total = int(quotas.sum())
    wanted = total if overall is None else min(overall, total)
    if wanted == sizes.sum():
        return None
    if wanted > MAX_DRAWN:
        raise InputError(
            f"The caps leave {wanted:,} pairs, and a sample may have up to {MAX_DRAWN:,}. "
            "Lower a cap, or set none to go through all the pairs."
        )
    if wanted < total and balance:
        quotas = _level(quotas, wanted, rng)
    elif wanted < total:
        # A uniform draw from a uniform draw is uniform, so the first need never be made:
        # it only decides how many of the second fall to each task.
        slots = _without_replacement(np.array([total]), np.array([wanted]), rng)
        quotas = _count_by_task(slots, quotas)
    return _without_replacement(sizes, quotas, rng)


def _level(limits: Ints, wanted: int, rng: np.random.Generator) -> Ints:
    """Shares of `wanted` that are as equal as the limits allow."""
    low, high = 0, wanted
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high) if np.minimum(limits, middle).sum() <= wanted else (low, middle - 1)
        )
    shares = np.minimum(limits, low)
    shares[rng.permutation(np.flatnonzero(limits > low))[: wanted - shares.sum()]] += 1
    return shares


def _count_by_task(numbers: Ints, sizes: Ints) -> Ints:
    return np.diff(np.searchsorted(numbers, np.cumsum(sizes)), prepend=0)


def _without_replacement(sizes: Ints, quotas: Ints, rng: np.random.Generator) -> Ints:
    """Draw with replacement, and again for each repeat. A task that keeps most of its pairs
    draws those to leave out instead, so that under half of the draws ever repeat."""
    starts = np.cumsum(sizes) - sizes
    dense = quotas * 2 > sizes
    needed = np.where(dense, sizes - quotas, quotas)
    drawn = np.empty(0, np.int64)
    while (lacking := needed - _count_by_task(drawn, sizes)).any():
        fresh = np.repeat(starts, lacking) + rng.integers(np.repeat(sizes, lacking))
        drawn = np.sort(np.concatenate([drawn, np.sort(fresh)]), kind="stable")
        drawn = drawn[np.diff(drawn, prepend=-1) > 0]
    whole = sizes[dense]
    every = np.repeat(starts[dense] - np.cumsum(whole) + whole, whole) + np.arange(whole.sum())
    return np.setxor1d(drawn, every, assume_unique=True)
