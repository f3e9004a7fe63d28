"""The distribution over the next token. Sampling and training both get it from here."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltree.episodes.record import Span
from rolltree.models.policy import Policy
from rolltree.models.tree import Ints


class Choice(NamedTuple):
    temperature: float = 1.0
    allowed: tuple[int, ...] | None = None
    barred: tuple[int, ...] = ()


def choices_of(span: Span) -> list[Choice]:
    """What each token of a trained span was drawn from."""
    if (how := span.sampling) is None:
        return [Choice()] * len(span.tokens)
    allowed = how.allowed or [None] * len(span.tokens)
    return [Choice(how.temperature, ids, how.barred) for ids in allowed]


def log_distributions(
    policy: Policy, states: Tensor, index: Ints, choices: Sequence[Choice]
) -> Iterator[tuple[list[int], Tensor | None, Tensor]]:
    """Yields indices of choices, sorted ids (None: all), and log-probabilities (choices, ids).

    `index` gives the place of each choice's state.
    Restricted choices come apart from free ones, as they need only a few rows of the output layer.
    """
    for restricted in (False, True):
        members = [i for i, c in enumerate(choices) if (c.allowed is not None) == restricted]
        if not members:
            continue
        chosen = [choices[i] for i in members]
        own = states[policy.tensor(index[members])]
        ids, logits = (_restricted if restricted else _free)(policy, own, chosen)
        temperatures = [choice.temperature or 1.0 for choice in chosen]
        if set(temperatures) != {1.0}:
            logits = logits / policy.tensor(temperatures)[:, None]
        yield members, ids, logits.log_softmax(-1)


def _free(policy: Policy, states: Tensor, choices: list[Choice]) -> tuple[Tensor | None, Tensor]:
    logits = policy.logits(states)
    if barred := [(i, token) for i, choice in enumerate(choices) for token in choice.barred]:
        logits.index_put_(tuple(policy.tensor(barred).T), logits.new_tensor(-torch.inf))
    return None, logits


def _restricted(
    policy: Policy, states: Tensor, choices: list[Choice]
) -> tuple[Tensor | None, Tensor]:
    sets = [np.array(choice.allowed) for choice in choices]
    union = np.unique(np.concatenate(sets))
    barred = np.ones((len(sets), len(union)), dtype=bool)
    for index, allowed in enumerate(sets):
        barred[index, np.searchsorted(union, allowed)] = False
    ids = policy.tensor(union)
    return ids, policy.logits(states, ids).masked_fill(policy.tensor(barred), -torch.inf)
