"""What the trainer needs from an algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from rolltree.episodes.record import Episode, Session
from rolltree.errors import RunError
from rolltree.rollout.scores import Groups
from rolltree.training.config import TrainConfig


@dataclass(frozen=True)
class Target:
    """A row to train on. Its weight holds the whole batch's denominator, so losses just add up."""

    session: Session
    advantage: float
    weight: float
    reference: np.ndarray | None = None


@dataclass(frozen=True)
class Targets:
    rows: list[Target]
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Tokens:
    """Some trained tokens. Each tensor is (tokens,), with NaN where a value is missing."""

    logprobs: Tensor
    entropy: Tensor
    sampled_logprobs: Tensor
    old_logprobs: Tensor
    """Under the weights as they were before the first update on this batch."""
    reference_logprobs: Tensor
    advantage: Tensor


class Scorer(Protocol):
    def logprobs(self, sessions: Sequence[Session], *, reference: bool = False) -> list[np.ndarray]:
        """Of each session's trained tokens, under the current or the starting weights."""


class Algorithm(Protocol):
    @property
    def needs_reference(self) -> bool: ...

    def targets(self, groups: Groups, scorer: Scorer) -> Targets: ...

    def loss(self, tokens: Tokens) -> Tensor:
        """Each token's loss, before its weight."""


def trained_sessions(episode: Episode, config: TrainConfig) -> list[Session]:
    sessions = episode.sessions[-1:] if config.last_session_only else episode.sessions
    return [session for session in sessions if session.trained_tokens]


def token_weights(episodes: Sequence[Episode], config: TrainConfig) -> list[float]:
    """The weight of each episode's tokens, which no split into sessions can change."""
    sizes = [sum(s.trained_tokens for s in trained_sessions(e, config)) for e in episodes]
    if not (total := sum(sizes)):
        raise RunError("no episode of this step has a token to train on: all were forced or cut.")
    if config.loss_mean == "token":
        return [1 / total] * len(sizes)
    return [1 / (size * len(sizes)) if size else 0.0 for size in sizes]
