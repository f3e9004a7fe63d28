"""How many of each trajectory's pairs a judge gets right, counted without listing the pairs."""

import numpy as np

from rolltree.preferences.grades import Grades
from rolltree.preferences.values import Floats, Ints


class Concordance:
    """The arrays that come out are in the order of `task`, which is sorted."""

    def __init__(self, grades: Grades, scores: Floats) -> None:
        self._grades = grades
        levels, score_rank = np.unique(scores, return_inverse=True)
        keys = grades.task * len(levels) + score_rank
        self._order = np.argsort(keys)
        keys, self.task = keys[self._order], grades.task[self._order]
        # Around each trajectory, the runs of its task that score lower, the same and higher.
        self._edges = np.stack(
            [
                np.searchsorted(self.task, self.task),
                np.searchsorted(keys, keys),
                np.searchsorted(keys, keys, side="right"),
                np.searchsorted(self.task, self.task, side="right"),
            ]
        )
        runs = np.diff(self._edges, axis=0)
        self.scored_differently: Ints = runs[0] + runs[2]

    def count(self, margin: float) -> Ints:
        """[as chosen, as rejected] x [correct, tied, wrong] x trajectories."""
        rank, beaten = self._grades.bounds(margin)
        rank = rank[self._order]
        first_better = np.searchsorted(beaten, rank, side="right")
        worse = _count_below(rank, self._edges, beaten[rank])
        better = np.diff(self._edges, axis=0) - _count_below(rank, self._edges, first_better)
        return np.stack([worse, better[::-1]])


def _count_below(values: Ints, edges: Ints, limits: Ints) -> Ints:
    """For each i, how many of `values[edges[k, i] : edges[k + 1, i]]` are below `limits[i]`.

    A wavelet matrix: each pass sorts by one bit, and follows the values that match the limit.
    """
    below = np.zeros_like(edges)
    for bit in reversed(range((int(values.max()) + 1).bit_length())):
        clear = (values >> bit) & 1 == 0
        clear_before = np.concatenate([[0], np.cumsum(clear)])
        moved = clear_before[edges]
        limit_set = (limits >> bit) & 1
        below += moved * limit_set
        edges = np.where(limit_set, clear_before[-1] + edges - moved, moved)
        values = np.concatenate([values[clear], values[~clear]])
    return np.diff(below, axis=0)
