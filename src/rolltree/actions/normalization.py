"""Quantile normalisation of each joint. It is affine, so nothing is ever clipped."""

from dataclasses import dataclass

import numpy as np

from rolltree.actions.chunks import Floats


@dataclass(frozen=True)
class Normalization:
    """Maps each joint's 1st and 99th percentiles to -1 and 1."""

    offset: Floats  # (D,)
    scale: Floats  # (D,)

    def __post_init__(self) -> None:
        finite = np.isfinite(self.offset).all() and np.isfinite(self.scale).all()
        if not (finite and self.offset.shape == self.scale.shape and (self.scale > 0).all()):
            raise ValueError("each joint needs a finite offset and a positive scale")

    @classmethod
    def fit(cls, frames: Floats, extremes: Floats | None = None) -> "Normalization":
        """From (frames, D). `extremes` holds further frames that count only towards the range."""
        low, high = np.quantile(frames, [0.01, 0.99], axis=0)
        offset, scale = (low + high) / 2, (high - low) / 2
        bounds = [frames.min(axis=0), frames.max(axis=0), *([] if extremes is None else extremes)]
        reach = np.abs(np.array(bounds) - offset).max(axis=0)
        # A joint that moves in under 1% of the frames has no quantile range: use its whole range.
        scale = np.where(scale > 1e-6 * reach, scale, reach)
        # One that never moves, but for float32 rounding, keeps its own units.
        return cls(offset, np.where(reach > 2e-7 * np.abs(offset) + 1e-12, scale, 1.0))

    def apply(self, actions: Floats) -> Floats:
        return (actions - self.offset) / self.scale

    def invert(self, normalized: Floats) -> Floats:
        return normalized * self.scale + self.offset


def apply(normalization: Normalization | None, actions: Floats) -> Floats:
    return actions if normalization is None else normalization.apply(actions)


def invert(normalization: Normalization | None, normalized: Floats) -> Floats:
    return normalized if normalization is None else normalization.invert(normalized)
