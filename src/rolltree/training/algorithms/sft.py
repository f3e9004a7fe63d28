"""Supervised fine-tuning on the policy's own tokens."""

from dataclasses import dataclass

from torch import Tensor

from rolltree.rollout.scores import Groups
from rolltree.training.algorithms.protocol import (
    Scorer,
    Target,
    Targets,
    Tokens,
    token_weights,
    trained_sessions,
)
from rolltree.training.config import TrainConfig


@dataclass(frozen=True)
class Sft:
    config: TrainConfig
    needs_reference = False

    def targets(self, groups: Groups, scorer: Scorer) -> Targets:
        episodes = [episode for group in groups for episode in group]
        weights = token_weights(episodes, self.config)
        return Targets(
            [
                Target(session, 1.0, weight)
                for episode, weight in zip(episodes, weights, strict=True)
                for session in trained_sessions(episode, self.config)
            ]
        )

    def loss(self, tokens: Tokens) -> Tensor:
        return -tokens.logprobs
