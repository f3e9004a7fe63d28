"""Which task comes when. Everything follows from the run's seed and a position, without state."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from itertools import islice

import numpy as np

from rolltree.datasets import Task, Tasks
from rolltree.datasets.identity import prompt_id
from rolltree.envs.grading.live_episode import TrainerState
from rolltree.envs.protocol import FIRST_HELD_OUT_SEED
from rolltree.episodes import Episode
from rolltree.models.tree import Ints


def derive_seed(*identity: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:7])


def shuffled_index(position: int, size: int, seed: int, backwards: bool = False) -> int:
    """The item at a position in endless passes over `size` items, each pass in a new order."""
    epoch, offset = divmod(position, size)
    return int(_order(size, seed, epoch)[~offset if backwards else offset])


@lru_cache(maxsize=16)  # Each part of a mixture has an order of its own.
def _order(size: int, seed: int, epoch: int) -> Ints:
    return np.random.default_rng(derive_seed(seed, epoch)).permutation(size)


@dataclass(frozen=True)
class PromptGroup:
    """A group to play: `size` episodes of one task, from one seed."""

    group_id: str
    seed: int
    size: int
    tasks: Sequence[Task] | None = None
    index: int = 0
    trainer_state: TrainerState = field(default_factory=TrainerState)
    environment: str = ""
    """Its part of a mixture."""
    again: bool = False
    """Adaptive sampling has returned to this task."""
    kept: Episode | None = None
    shared_turns: int = 0
    """Each episode begins with this many turns of `kept`."""

    def task(self) -> Task | None:
        return None if self.tasks is None else self.tasks[self.index]

    def task_id(self) -> int | None:
        """None where the environment makes the task from the seed."""
        if isinstance(self.tasks, Tasks):
            return int(self.tasks.ids[self.index])
        return None if self.tasks is None else prompt_id(self.tasks[self.index].messages)


def training_seed(seed: int, position: int) -> int:
    return derive_seed(seed, "train", position) % FIRST_HELD_OUT_SEED


def first_held_out_seed(seed: int) -> int:
    return FIRST_HELD_OUT_SEED + derive_seed(seed, "eval") % (FIRST_HELD_OUT_SEED // 2)


def interleaved(weights: Mapping[str, float], start: int) -> Iterator[tuple[str, int]]:
    """From position `start` on: each name, with the number of times that it came before.

    A name's k-th turn is due at (k + 1/2) / its share, as in Webster's method of apportionment.
    So every stretch has close to the right shares, and a position needs no replay from 0.
    """
    total = sum(map(Fraction, weights.values()))
    shares = {name: Fraction(weight) / total for name, weight in weights.items()}
    half, earlier = Fraction(1, 2), max(0, start - len(shares))
    counts = {name: math.floor(earlier * share + half) for name, share in shares.items()}

    def following() -> Iterator[tuple[str, int]]:
        while True:
            name = min(shares, key=lambda n: (counts[n] + half) / shares[n])
            yield name, counts[name]
            counts[name] += 1

    return islice(following(), start - sum(counts.values()), None)
