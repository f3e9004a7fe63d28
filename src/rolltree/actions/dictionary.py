"""A dictionary of phrases for each starting position: variable-to-fixed coding, after Tunstall.

A phrase gives the integers from its starting position up to its last non-zero one, or up to the
end of the chunk. Phrases come from a smooth model, not from counts, so that a few episodes are
enough to fill every dictionary with phrases that new episodes use.
"""

from dataclasses import dataclass

import numpy as np

from rolltree.actions.chunks import Floats, Ints
from rolltree.actions.mixture import Mixture

_MOST_TERMS = 12
# A position at which fewer chunks than this can start a phrase gets a small dictionary.
_RARE = 0.005


@dataclass(frozen=True)
class Dictionary:
    """All phrases, by starting position, as the rows of a sparse matrix."""

    counts: Ints  # (N,) phrases that start at each position
    ends: Ints  # (phrases,) the position after each
    sizes: Ints  # (phrases,) its number of non-zero terms
    slots: Ints  # (terms,) the position of each term
    levels: Ints  # (terms,) and its integer

    def __post_init__(self) -> None:
        starts = np.repeat(np.arange(len(self.counts)), self.counts)
        if not (
            len(starts) == len(self.ends) == len(self.sizes)
            and self.sizes.sum() == len(self.slots) == len(self.levels)
            and ((starts < self.ends) & (self.ends <= len(self.counts))).all()
            and ((self.slots >= 0) & (self.slots < np.repeat(self.ends, self.sizes))).all()
        ):
            raise ValueError("the dictionary's tables disagree")

    def first_terms(self) -> Ints:
        """Where each phrase's terms start, and where the last one's end."""
        return np.append(0, self.sizes.cumsum(dtype=np.int64))


@dataclass(frozen=True)
class _Pool:
    """The likeliest phrases from one position. Row 0 is the empty phrase."""

    likelihood: Floats  # (phrases, kinds)
    ends: Ints
    parents: Ints  # the row of the longest phrase that this one extends
    slots: Ints  # (phrases, _MOST_TERMS)
    levels: Ints  # the same, padded with zeros


def build_dictionary(mixture: Mixture, size: int) -> Dictionary:
    """At most `size` phrases a position, built from the last position to the first."""
    length = mixture.coefficients.shape[1]
    weights = mixture.weights
    blank = np.zeros((2, _MOST_TERMS), np.int16)
    # Past the last position there is only the empty phrase, and the one that closes the chunk.
    pool = _Pool(
        np.ones((2, len(weights))), np.array([length, length]), np.array([0, 0]), blank, blank
    )
    used = np.append(1, (np.abs(mixture.coefficients) > 0.5).mean(axis=0))
    parts = []
    for position in reversed(range(length)):
        pool = _prepend(pool, position, *mixture.levels(position), weights, 3 * size)
        rows = _most_used(pool, weights, size if used[position] > _RARE else min(size, 64))
        levels, slots = pool.levels[rows], pool.slots[rows]
        terms = levels != 0
        parts.append(([len(rows)], pool.ends[rows], terms.sum(axis=1), slots[terms], levels[terms]))
    return Dictionary(*(np.concatenate(c).astype(np.int16) for c in zip(*parts[::-1], strict=True)))


def _prepend(
    pool: _Pool, position: int, levels: Ints, chances: Floats, weights: Floats, keep: int
) -> _Pool:
    """The pool one position earlier: each likely integer before each likely phrase."""
    zero = len(levels) // 2
    joint = (chances * weights) @ pool.likelihood.T
    joint[zero, 0] = 0
    full = pool.levels[:, -1] != 0
    joint[:zero, full] = joint[zero + 1 :, full] = 0
    flat = joint.ravel()
    chosen = np.flatnonzero(flat > 1e-8)
    if len(chosen) > keep:
        chosen = chosen[np.argpartition(-flat[chosen], keep)[:keep]]
    head, tail = np.divmod(np.append(zero * joint.shape[1], chosen), joint.shape[1])

    row_of = np.zeros(joint.shape, np.int32)
    row_of[head, tail] = np.arange(len(head))
    parents = np.where(tail == 0, 0, row_of[head, pool.parents[tail]])
    likelihood = chances[head] * pool.likelihood[tail]
    ends, slots, terms = pool.ends[tail], pool.slots[tail], pool.levels[tail]
    likelihood[0], ends[0] = 1, position
    grown = head != zero
    for table, first in ((slots, position), (terms, levels[head[grown]])):
        table[grown, 1:] = table[grown, :-1]
        table[grown, 0] = first
    return _Pool(likelihood, ends, parents, slots, terms)


def _most_used(pool: _Pool, weights: Floats, size: int) -> Ints:
    """Drop, a few at a time, the phrases that the longest match would gain least from."""
    chance = pool.likelihood @ weights
    parents = pool.parents.copy()
    alive = pool.levels[:, 0] != 0
    information = -np.log2(chance)
    while (excess := int(alive.sum()) - size) > 0:
        rows = np.flatnonzero(alive)
        use = chance - np.bincount(parents[rows], chance[rows], len(chance))
        gain = information[rows] - information[parents[rows]] + 1
        # Without any phrase to fall back on, the coder must spell the number out.
        worth = use[rows] * (gain + 10 * (parents[rows] == 0))
        alive[rows[np.argsort(worth, kind="stable")[: max(excess // 3, min(excess, 32))]]] = False
        while (orphans := ~alive[parents] & (parents != 0)).any():
            parents[orphans] = parents[parents[orphans]]
    rows = np.flatnonzero(alive)
    # Low ids are then the likely ones at every position, a prior that a policy learns once.
    return rows[np.argsort(-chance[rows], kind="stable")]
