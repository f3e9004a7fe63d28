"""Seeded choice of what to hold out."""

import numpy as np
from numpy.typing import NDArray

from rolltree.errors import InputError


def choose_held_out(total: int, held_out: float | int, seed: int, what: str) -> NDArray[np.bool_]:
    """A mask over `total` items. A share above zero holds out at least one, and never all."""
    if 0 < held_out < 1:
        count = max(min(round(total * held_out), total - 1), 1)
    elif held_out == 0 or (held_out > 0 and not isinstance(held_out, float)):
        count = int(held_out)
    else:
        raise InputError(f"Cannot hold out {held_out}: give a share below 1, or a whole number.")
    if count and count >= total:
        raise InputError(f"Holding out {count:,} of the {total:,} {what} leaves none to train on.")
    mask = np.zeros(total, bool)
    mask[seeded(seed).permutation(total)[:count]] = True
    return mask


def seeded(seed: int) -> np.random.Generator:
    """A generator for any whole number; numpy refuses negative ones."""
    return np.random.default_rng(seed % 2**64)
