"""Exploration without a bonus to tune: where no try succeeds, make room for one that is new.

If all turns that were tried from a context failed, success needs another, and so its probability
is at most that of the untried ones. The gradient of the log of that bound lowers each tried turn
by its own probability. Unlike that of the entropy, it does not vanish as the model grows sure, and
it never favours noise: it ends once a new turn is as likely as a repeated one.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rolltree.algorithms.batch import Batch
from rolltree.episodes import Episode
from rolltree.episodes.record import Span, identity

# The share of tries that should be new.
_TARGET = 0.5
# Rounding must not make an untried share of almost 0 into a huge weight.
_LEAST_UNTRIED = 0.02
# A less likely turn is not worth its backward pass.
_LEAST_PROBABILITY = 0.02


def probability(turn: Sequence[Span]) -> float:
    return math.exp(sum(sum(span.logprobs or ()) for span in turn))


def with_exploration(group: Batch) -> Batch:
    explored = []
    found = exploration_advantages([sample.episode for sample in group])
    for sample, values in zip(group, found, strict=True):
        if np.any(values):
            weight = sample.weight if np.any(sample.weight) else None
            sample = replace(sample, advantage=np.add(values, sample.advantage), weight=weight)
        explored.append(sample)
    return explored


def exploration_advantages(group: Sequence[Episode]) -> list[np.ndarray | float]:
    """For each trained token of each episode. A whole group weighs at most as much as one episode
    of advantage 1.
    """
    if any(episode.success or not episode.turns for episode in group):
        return [0.0] * len(group)
    tried: defaultdict[int, dict[int, float]] = defaultdict(dict)
    paths = []
    for episode in group:
        paths.append(path := list[tuple[int, int]]())
        own = episode.turn_spans(episode.shared_turns)
        for context, turn in () if episode.source == "replay" else own:
            path.append((identity(context), identity(turn)))
            tried[path[-1][0]][path[-1][1]] = probability(turn)
    takers, visits = Counter(x for p in paths for x in p), Counter(c for p in paths for c, _ in p)

    def advantage(context: int, turn: int) -> float:
        if (own := tried[context][turn]) < _LEAST_PROBABILITY or visits[context] < 2:
            return 0.0
        untried = max(1 - sum(tried[context].values()), 0) + _LEAST_UNTRIED
        return -max(1 / untried - 1 / _TARGET, 0) * own * visits[context] / takers[context, turn]

    found: list[np.ndarray | float] = []
    for episode, path in zip(group, paths, strict=True):
        values = [0.0] * (len(episode.turns) - len(path)) + [advantage(*x) for x in path]
        found.append(np.array(values)[episode.token_turns] / (len(group) * len(episode.turns)))
    return found
