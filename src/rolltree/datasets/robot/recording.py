"""What every reader returns, and the checks that all of them share."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolltree.errors import InputError

Floats = NDArray[np.float64]

MOST_VALUES = 200_000_000


@dataclass(frozen=True)
class Trajectory:
    """One episode's actions."""

    name: str
    actions: Floats  # (frames, D)
    joints: tuple[str, ...]
    task: str | None = None


@dataclass(frozen=True)
class Recording:
    episodes: tuple[Trajectory, ...]
    fps: float | None = None
    # What the reader left out or doubts, for the user to see.
    notes: tuple[str, ...] = ()

    @property
    def joints(self) -> tuple[str, ...]:
        return self.episodes[0].joints


def check_size(place: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise InputError(
            f"{place}: {math.prod(shape):,} action values are more than the limit of "
            f"{MOST_VALUES:,}. Give a part of the episodes: fitting uses only a sample."
        )


def as_floats(place: str, values: Any) -> Floats:
    """An array, a list, or an HDF5 data set, which is read only once its size is known."""
    check_size(place, getattr(values, "shape", None) or ())
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "fiubOU":
            raise ValueError(f"found {array.dtype}")
        # Text goes through Python, whose complaint quotes the value plainly.
        return array.astype(object if array.dtype.kind == "U" else array.dtype).astype(np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        cause = "its rows differ in length" if "inhomogeneous" in str(error) else error
        raise InputError(f"{place}: not an array of numbers: {cause}.") from error


def joint_names(field: str, width: int) -> list[str]:
    return [field] if width == 1 else [f"{field}[{index}]" for index in range(width)]


def natural_order(text: object) -> list[tuple[str, int]]:
    """A sort key that puts demo_2 before demo_10."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"(\D*)(\d{0,18})", str(text))]
