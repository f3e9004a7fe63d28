"""Some of the trajectories that a head was fitted to. They are saved with it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_TRAJECTORIES, _MOST_BYTES = 512, 2**27


class Known(NamedTuple):
    """A row for each trajectory."""

    clips: Tensor
    """Trajectories x frames x rows x columns x components, as `Head.compress` gives them."""
    texts: Tensor
    success: Tensor

    @classmethod
    def joined(cls, parts: Iterable["Known"]) -> "Known":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def take(self, rows: Tensor | list[int]) -> "Known":
        return Known(*(column[rows] for column in self))

    @property
    def room(self) -> int:
        """How many are kept. A quarter is for those of the first training."""
        return min(_MOST_TRAJECTORIES, _MOST_BYTES // (2 * math.prod(self.clips.shape[1:])))

    def followed_by(self, later: "Known") -> "Known":
        """Where there is no room, the first and the latest stay."""
        both = Known.joined([self, later])
        rows, first = torch.arange(len(both.clips)), self.room // 4
        return both.take((rows < first) | (rows >= len(rows) - (self.room - first)))

    def distances(self, others: "Known") -> Tensor:
        """Its rows x the others', between their last frames."""
        own, theirs = (side.clips[:, -1].flatten(1).float() for side in (self, others))
        return torch.cdist(own, theirs)
