"""What adaptive sampling changes in an algorithm's batch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from rolltree.algorithms.batch import Algorithm, Batch, Groups, TrainingSample
from rolltree.algorithms.exploration import with_exploration


def adaptive_batch(algorithm: Algorithm, groups: Groups) -> tuple[Batch, dict[str, Any], int]:
    """Also returns the number of rehearsals, and of groups whose rewards differ."""
    played = [group for group in groups if group[0].source != "replay"]
    rehearsed = [group[0] for group in groups if group[0].source == "replay"]
    made, metrics = algorithm.make_batch(played)
    batch, useful = Batch(), len(rehearsed)
    for _, own in groupby(made, lambda sample: sample.episode.group_id):
        samples = list(own)
        useful += any(np.any(sample.advantage) for sample in samples)
        batch += with_exploration([_blamed_in_time(sample, samples) for sample in samples])
    batch += map(TrainingSample, rehearsed)
    return batch, metrics, useful


def _blamed_in_time(sample: TrainingSample, group: Sequence[TrainingSample]) -> TrainingSample:
    """No blame for the turns after every better episode had ended, as none did better from there.

    Otherwise the model unlearns whatever only failures do, such as trying again.
    """
    own = np.asarray(sample.advantage)
    if not sample.episode.turns or own.max(initial=0) > 0 or len(np.unique(own[own != 0])) != 1:
        return sample
    better = [s for s in group if np.min(s.advantage, initial=0) > own.min()]
    turns = max((len(s.episode.turns) for s in better), default=len(sample.episode.turns))
    if turns >= len(sample.episode.turns):
        return sample
    return replace(sample, advantage=np.where(np.less(sample.episode.token_turns, turns), own, 0))
