"""Intervals for statistics of pairs. Pairs that share a trajectory are not independent, so
these come from resampling trajectories: a jackknife, which leaves each one out in turn."""

import numpy as np
from scipy.special import stdtrit

from rolltree.preferences.values import Floats, Ints


def jackknife(share: Floats, left_out: Floats, group: Ints, fallback: Floats) -> Floats:
    """The 95% interval (2 x groups) of each group's share, which lies in [0, 1].

    `left_out` is the share of `group` without each of its trajectories. The jackknife's variance
    gives an effective sample size for Wilson's interval, which stays honest near 0 and 1. Where
    there is no variance to see, as for a judge that is always right, the size is `fallback`.
    """

    def total(values: Floats) -> Floats:
        return np.bincount(group, values, len(share)).astype(np.float64)

    with np.errstate(divide="ignore", invalid="ignore"):
        count = total(np.ones(len(group)))
        spread = total((left_out - (total(left_out) / count)[group]) ** 2)
        variance = spread * (count - 1) / count
        size = np.where(variance > 1e-24, share * (1 - share) / variance, 0)
        size = np.where(size > 0, size, fallback)
        weight = stdtrit(np.maximum(count - 1, 1), 0.975) ** 2 / size
        centre = share + weight / 2
        half = np.sqrt(weight * share * (1 - share) + weight**2 / 4)
        low, high = (centre - half) / (1 + weight), (centre + half) / (1 + weight)
    return np.stack([np.clip(low, 0, share), np.clip(high, share, 1)])
