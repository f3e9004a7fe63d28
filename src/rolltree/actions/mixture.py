"""How likely each integer is at each position, for a few kinds of chunk (still, fast, ...)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from rolltree.actions.chunks import Floats, Ints

LARGEST_LEVEL = 1023
_DEAD_ZONE = 0.15
_MOST_KINDS = 24


def quantise(coefficients: Floats) -> Floats:
    """Round with a lean towards zero, as the search for few tokens will."""
    return np.sign(coefficients) * np.floor(np.abs(coefficients) + 0.5 - _DEAD_ZONE)


@dataclass(frozen=True)
class Mixture:
    coefficients: Floats  # (B, N), in steps
    membership: Floats  # (B, kinds), rows sum to 1

    @classmethod
    def fit(cls, coefficients: Floats) -> "Mixture":
        """A diagonal Gaussian mixture by EM, on a scale that is logarithmic for large values."""
        coefficients = coefficients.clip(-LARGEST_LEVEL, LARGEST_LEVEL)
        features = np.arcsinh(coefficients).astype(np.float32)
        squares = np.square(features)
        count = len(features)
        kinds = int(np.clip(count // 50, 1, _MOST_KINDS))
        by_energy = np.argsort(np.argsort(squares.sum(axis=1), kind="stable"))
        membership = np.eye(kinds, dtype=np.float32)[by_energy * kinds // count]
        for _ in range(15):
            mass = membership.sum(axis=0)[:, None] + 1e-3
            mean = membership.T @ features / mass
            variance = np.maximum(membership.T @ squares / mass - mean**2, 0) + 0.1
            fit = features @ (mean / variance).T - squares @ (0.5 / variance).T
            fit += np.log(mass[:, 0]) - 0.5 * (mean**2 / variance + np.log(variance)).sum(axis=1)
            # The floor keeps denormal numbers, which are slow, out of the products.
            membership = softmax(np.maximum(fit - fit.max(axis=1, keepdims=True), -20), axis=1)
        return cls(np.asfortranarray(coefficients), membership.astype(np.float64))

    @property
    def weights(self) -> Floats:
        return self.membership.mean(axis=0)

    def levels(self, position: int) -> tuple[Ints, Floats]:
        """The integers -r..r, and their probabilities (2r + 1, kinds) at this position."""
        values = self.coefficients[:, position]
        reach = int(min(1.5 * np.abs(values).max() + 4, LARGEST_LEVEL))
        levels = np.arange(-reach, reach + 1)
        edges = np.append(levels - 0.5, reach + 0.5)
        edges += _DEAD_ZONE * np.sign(edges)
        share = self.membership / self.membership.sum(axis=0)
        mean = values @ share
        spread = (np.abs(values[:, None] - mean) * share).sum(axis=0)
        seen = np.zeros((len(levels), share.shape[1]))
        rounded = quantise(values).astype(np.int64) + reach
        for kind in range(share.shape[1]):
            seen[:, kind] = np.bincount(rounded, share[:, kind], len(levels))
        smooth = _heavy_tailed(edges[:, None] - mean, spread)
        overall = _heavy_tailed(edges[:, None], np.abs(values).mean())
        return levels, 0.6 * seen + 0.35 * smooth + 0.05 * overall


def _heavy_tailed(edges: Floats, spread: Floats) -> Floats:
    """The mass between edges of Student's t with 2 degrees of freedom."""
    standard = edges / (0.9 * spread + 0.01)
    return np.diff(standard / (2 * np.sqrt(2 + standard**2)), axis=0)
