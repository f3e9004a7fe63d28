"""What an algorithm is: how it makes a batch, and what its loss is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rolltree._util.settings import Section
from rolltree.episodes import Episode

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TrainingSample:
    """An episode to train on. Each value is one number, or one for each trained token."""

    episode: Episode
    advantage: ArrayLike = 1.0
    weight: ArrayLike | None = None
    """By default 1 over the batch's trained tokens. An episode of weight 0 is not computed."""
    reference_logprobs: ArrayLike | None = None
    old_logprobs: ArrayLike | None = None
    """From before the first update on this batch. By default, those of the current weights."""
    format_weight: float = 0.0
    """Each forced or restricted token adds this times minus the log-probability of all that were
    allowed there, whatever the loss. That teaches the model to keep to the restriction."""
    raises_taken: bool = False
    """That loss raises the token that was taken, and not all plausible ones alike."""


@dataclass(frozen=True)
class LossInputs:
    """The trained tokens of a batch. Each tensor is (tokens,), with NaN for a missing value."""

    logprobs: "Tensor"
    entropy: "Tensor"
    """Only these first two have a gradient."""
    sampled_logprobs: "Tensor"
    old_logprobs: "Tensor"
    reference_logprobs: "Tensor"
    advantages: "Tensor"
    weights: "Tensor"
    episode: "Tensor"
    """The index in the batch of the token's episode."""
    replayed: Any = None
    """Whether the token is from a kept episode. Its `sampled_logprobs` are then `old_logprobs`."""


LossOutput = tuple["Tensor", Mapping[str, Any]]
"""A scalar, and a dict of metrics."""
Loss = Callable[[LossInputs], "Tensor | LossOutput"]
Groups = Sequence[Sequence[Episode]]
Batch = list[TrainingSample]
Source = Literal["rollouts", "examples", "pairs"]


class Algorithm(Section):
    """A way to train. The fields of a subclass are its keys of `[train]`."""

    source: ClassVar[Source] = "rollouts"
    """Its groups are the model's own episodes on one task; or single episodes, from `train.data`
    or the teacher; or a chosen and a rejected episode from `train.data`."""
    lora_rate: ClassVar[float] = 1e-4
    """The default `train.learning_rate` for LoRA on a model with weights as large as SmolLM2's."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def make_batch(self, groups: Groups) -> tuple[Batch, dict[str, Any]]:
        """The samples to train on, and metrics. No episode that was left out is among `groups`."""
        return [TrainingSample(episode) for group in groups for episode in group], {}

    def compute_loss(self, inputs: LossInputs) -> LossOutput:
        raise NotImplementedError(f"{type(self).__name__} needs a compute_loss method.")

    def needs_reference(self) -> bool:
        """Whether the loss reads `reference_logprobs`."""
        return False

    def needs_old_logprobs(self) -> bool:
        """Whether the loss reads `old_logprobs`."""
        return False

    def min_group_size(self) -> int:
        return 1

    def has_signal(self, group: Sequence[Episode]) -> bool:
        """Whether the group would teach anything. `rollout.max_extra_groups` replaces the rest."""
        return True

    def adapts(self) -> bool:
        """Whether `rollout.adaptive` may add kept episodes and branches to its groups."""
        return False

    def teacher(self) -> str | None:
        """A frozen model, whose log-probabilities of the batch are given to `with_teacher`."""
        return None

    def with_teacher(
        self, batch: Sequence[TrainingSample], logprobs: Sequence[np.ndarray]
    ) -> tuple[Batch, dict[str, Any]]:
        return list(batch), {}


def shared_tokens(episode: Episode) -> np.ndarray:
    """Which trained tokens come before the turn at which the episode's group branches."""
    if not episode.shared_turns:
        return np.zeros(episode.trained_tokens, bool)
    return np.less(episode.token_turns, episode.shared_turns)


def replayed_tokens(episode: Episode) -> np.ndarray:
    """Which trained tokens were sampled for another episode."""
    return shared_tokens(episode) | (episode.source == "replay")


_Function = TypeVar("_Function", bound=Callable[..., Any])


def tokenwise(loss: _Function) -> _Function:
    """Mark a loss as a sum of terms that each depend on one token.

    Such a loss is called on each micro-batch. Any other needs the log-probabilities of the whole
    batch first, which costs one more forward pass.
    """
    vars(loss)["tokenwise"] = True
    return loss


def is_tokenwise(loss: Loss) -> bool:
    """A partial is as its function is, and a method may be marked by its object."""
    function = getattr(loss, "func", loss)
    return any(getattr(x, "tokenwise", False) for x in (function, getattr(function, "__self__", 0)))
