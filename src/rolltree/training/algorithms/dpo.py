"""Direct preference optimisation on pairs of whole episodes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit
from torch import Tensor

from rolltree.errors import RunError
from rolltree.rollout.scores import Groups
from rolltree.training.algorithms.protocol import Scorer, Target, Targets, Tokens, trained_sessions
from rolltree.training.config import TrainConfig


@dataclass(frozen=True)
class Dpo:
    """Each group is a pair: the chosen episode, then the rejected one.

    A pair's loss is no sum over tokens, but its gradient is, once the pair's margin is known. So
    the margins are measured first, and a pair may then span any number of micro-batches.
    """

    config: TrainConfig
    needs_reference = True

    def targets(self, groups: Groups, scorer: Scorer) -> Targets:
        rows = [
            (pair, sign, session)
            for pair, episodes in enumerate(groups)
            for sign, episode in zip((1, -1), episodes, strict=True)
            for session in trained_sessions(episode, self.config)
        ]
        if not rows:
            raise RunError("no pair of this step has a token to train on.")
        sessions = [session for _, _, session in rows]
        now, start = scorer.logprobs(sessions), scorer.logprobs(sessions, reference=True)
        margins = np.zeros(len(groups))
        for (pair, sign, _), current, reference in zip(rows, now, start, strict=True):
            margins[pair] += self.config.dpo_beta * sign * (current - reference).sum()
        weights = self.config.dpo_beta * expit(-margins) / len(groups)
        metrics = {
            "loss": float(-log_expit(margins).mean()),
            "margin": float(margins.mean()),
            "preference_accuracy": float((margins > 0).mean()),
        }
        return Targets([Target(s, sign, weights[pair]) for pair, sign, s in rows], metrics)

    def loss(self, tokens: Tokens) -> Tensor:
        return -tokens.advantage * tokens.logprobs
