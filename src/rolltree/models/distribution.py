"""The distribution over the next token. Sampling and training both get it from here."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltree.chat.template import Chat
from rolltree.episodes.record import Span
from rolltree.models.grammar import GrammarMatcher, Ids
from rolltree.models.policy import Policy
from rolltree.models.tree import Ints

_CPU_TILE = 1 << 18
# As good as a probability of 0, but no denormal number, on which a CPU is a hundred times slower.
LOWEST = -55.0


class _Replay:
    """A span's grammar, followed again when its ids are first needed."""

    def __init__(self, grammar: str, tokens: Ids) -> None:
        self._grammar, self._tokens = grammar, tokens
        self._ids: list[tuple[Ids | None, Ids]] = []

    def ids(self, chat: Chat, index: int) -> tuple[Ids | None, Ids]:
        if not self._ids:
            matcher, written = GrammarMatcher(self._grammar, chat), list[int]()
            for token in self._tokens:
                self._ids.append(matcher.next_ids(written))
                written.append(token)
        return self._ids[index]


class SamplingParams(NamedTuple):
    """The sampling parameters of one token."""

    temperature: float = 1.0
    allowed: tuple[int, ...] | None = None
    barred: tuple[int, ...] = ()
    replay: tuple[_Replay, int] | None = None
    """In place of the ids: a span that followed a grammar, and the token's index in it."""

    def with_ids(self, chat: Chat) -> "SamplingParams":
        if self.replay is None:
            return self
        span, index = self.replay
        return SamplingParams(self.temperature, *span.ids(chat, index))


def choices_of(span: Span) -> list[SamplingParams]:
    """What each token of a trained span was drawn from."""
    if (how := span.sampling) is None:
        return [SamplingParams()] * len(span.tokens)
    if how.grammar:
        replay = _Replay(how.grammar, span.tokens)
        return [
            SamplingParams(how.temperature, replay=(replay, i)) for i in range(len(span.tokens))
        ]
    allowed = how.allowed or [None] * len(span.tokens)
    return [SamplingParams(how.temperature, ids, how.barred) for ids in allowed]


def logits_of(
    policy: Policy, states: Tensor, index: Ints, choices: Sequence[SamplingParams]
) -> Iterator[tuple[list[int], Tensor | None, Tensor]]:
    """Yields indices of choices, sorted ids (None: all), and tempered logits (choices, ids).

    `index` gives each choice's row of `states`.
    Restricted choices come apart from free ones, as they need only a few rows of the output layer.
    """
    choices = [choice.with_ids(policy.chat) for choice in choices]
    for restricted in (False, True):
        members = [i for i, c in enumerate(choices) if (c.allowed is not None) == restricted]
        if not members:
            continue
        chosen = [choices[i] for i in members]
        ids, logits = (_restricted if restricted else _free)(policy, states, index[members], chosen)
        temperatures = [choice.temperature or 1.0 for choice in chosen]
        if set(temperatures) != {1.0}:
            logits = logits.div_(policy.tensor(temperatures)[:, None])
        yield members, ids, logits


def score(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of each row's column, and each row's entropy. Overwrites `logits`."""
    return _Score.apply(logits, columns[:, None])


class _Score(torch.autograd.Function):
    """By autograd, the same takes four copies of the logits. This turns them into probabilities,
    and then into their gradient, in place and a few rows at a time, which stay in a CPU's cache.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        ctx.probs, chosen, entropy = logits.detach(), [], []
        ctx.rows = max(2, _CPU_TILE // logits.shape[1]) if logits.is_cpu else len(logits)
        for tile, own in zip(ctx.probs.split(ctx.rows), columns.split(ctx.rows), strict=True):
            logprobs = tile.log_softmax(-1)
            chosen.append(logprobs.gather(1, own))
            # Barred ids are at minus infinity, and zero times that is NaN.
            torch.exp(logprobs.clamp_(min=LOWEST), out=tile)
            entropy.append(logprobs.mul_(tile).sum(-1))
        ctx.save_for_backward(columns, entropies := -torch.cat(entropy))
        ctx.set_materialize_grads(False)
        return torch.cat(chosen)[:, 0], entropies

    @staticmethod
    def backward(ctx: Any, grad_chosen: Tensor | None, grad_entropy: Tensor | None) -> Any:
        (columns, entropy), probs = ctx.saved_tensors, vars(ctx).pop("probs")
        grad_chosen = (torch.zeros_like(entropy) if grad_chosen is None else grad_chosen)[:, None]
        if grad_entropy is None:
            return probs.mul_(-grad_chosen).scatter_add_(1, columns, grad_chosen), None
        slope = -grad_entropy[:, None]
        parts = (probs, slope, slope * entropy[:, None] - grad_chosen)
        for tile, own_slope, offset in zip(*(x.split(ctx.rows) for x in parts), strict=True):
            tile.mul_(tile.log().mul_(own_slope).add_(offset))
        return probs.scatter_add_(1, columns, grad_chosen), None


def _free(
    policy: Policy, states: Tensor, index: Ints, choices: list[SamplingParams]
) -> tuple[Tensor | None, Tensor]:
    # Samples that have not parted yet share a state, and so the dearest product of a small model.
    distinct, copies = np.unique(index, return_inverse=True)
    if len(distinct) < len(index):
        logits = policy.logits(states[policy.tensor(distinct)]).index_select(
            0, policy.tensor(copies)
        )
    else:
        logits = policy.logits(states[policy.tensor(index)])
    for barred in {choice.barred for choice in choices} - {()}:
        rows = policy.tensor([i for i, choice in enumerate(choices) if choice.barred == barred])
        logits.detach()[rows[:, None], policy.tensor(barred)] = -torch.inf
    return None, logits


def _restricted(
    policy: Policy, states: Tensor, index: Ints, choices: list[SamplingParams]
) -> tuple[Tensor | None, Tensor]:
    distinct: dict[tuple[int, ...] | None, int] = {}
    rows = [distinct.setdefault(choice.allowed, len(distinct)) for choice in choices]
    sets = [np.array(allowed) for allowed in distinct]
    union = np.unique(np.concatenate(sets))
    barred = np.ones((len(sets), len(union)), dtype=bool)
    for row, allowed in zip(barred, sets, strict=True):
        row[np.searchsorted(union, allowed)] = False
    ids = policy.tensor(union)
    logits = policy.logits(states[policy.tensor(index)], ids)
    return ids, logits.masked_fill(policy.tensor(barred[rows]), -torch.inf)
