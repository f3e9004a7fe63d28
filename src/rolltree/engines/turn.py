"""One turn in the making: what it may write next, what it has written, and how it is drawn."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltree.engines.protocol import Request
from rolltree.episodes.record import Origin, Sampling, Span
from rolltree.errors import RunError
from rolltree.models.distribution import Choice, log_distributions
from rolltree.models.policy import Policy


class _Drawn(NamedTuple):
    token: int
    logprob: float
    choice: Choice | None  # None: forced


class Turn:
    def __init__(self, request: Request, policy: Policy) -> None:
        self.request = request
        self.row = policy.row(request.context)
        """The context, and what has been written."""
        self.limit = len(self.row) + request.max_new_tokens
        self.choice: Choice | None = None
        """What the next token is drawn from. None once the turn is over."""
        self.random = np.random.default_rng(request.seed)
        self._stop_ids, self._version = policy.chat.stop_ids, policy.version
        self._drawn: list[_Drawn] = []
        self._tokens: list[int] = []
        self._advance(0)

    def write(self, token: int, logprob: float) -> None:
        self._drawn.append(_Drawn(token, logprob, self.choice))
        self._tokens.append(token)
        self._advance(len(self._tokens) - 1)

    def spans(self) -> tuple[Span, ...]:
        spans = []
        for barred, group in groupby(self._drawn, lambda d: d.choice and d.choice.barred):
            tokens, logprobs, choices = zip(*group, strict=True)
            if barred is None:
                spans.append(Span(Origin.FORCED, tokens))
                continue
            allowed = tuple(c.allowed for c in choices) if self.request.restriction else None
            sampling = Sampling(self.request.temperature, self._version, allowed, barred)
            spans.append(Span(Origin.SAMPLED, tokens, logprobs, sampling))
        return tuple(spans)

    def _advance(self, known: int) -> None:
        """Write the tokens that leave no choice. The model then reads them in one pass."""
        while (choice := self._next_choice()) and choice.allowed and len(choice.allowed) == 1:
            self._drawn.append(_Drawn(choice.allowed[0], 0.0, None))
            self._tokens.append(choice.allowed[0])
        self.choice = choice
        self.row = self.row.followed_by(self._tokens[known:])

    def _next_choice(self) -> Choice | None:
        request, tokens = self.request, self._tokens
        if len(tokens) >= request.max_new_tokens or (tokens and tokens[-1] in self._stop_ids):
            return None
        if request.restriction:
            allowed = request.restriction.allowed(tokens)
            return Choice(request.temperature, allowed) if allowed else None
        early = len(tokens) < request.min_new_tokens
        return Choice(request.temperature, None, self._stop_ids if early else ())


def draw(policy: Policy, turns: Sequence[Turn], states: Tensor) -> None:
    """Write one token to each turn, from its state. Each turn has its own random stream."""
    choices = [turn.choice for turn in turns if turn.choice]
    for members, ids, logprobs in log_distributions(policy, states, np.arange(len(turns)), choices):
        # One uniform number against the running sum, where `multinomial` draws one for every id.
        totals = logprobs.exp().cumsum(-1)
        if not totals[:, -1].isfinite().all():
            raise RunError("the model's logits are not finite. Try a lower train.learning_rate.")
        uniform = [[min(turns[i].random.random(), 1 - 1e-7)] for i in members]
        columns = torch.searchsorted(totals, policy.tensor(uniform) * totals[:, -1:], right=True)
        if any(greedy := [choices[i].temperature == 0 for i in members]):
            likeliest = logprobs.argmax(-1, keepdim=True)
            columns = torch.where(policy.tensor(greedy)[:, None], likeliest, columns)
        tokens = columns[:, 0] if ids is None else ids[columns[:, 0]]
        drawn = logprobs.gather(1, columns)[:, 0]
        for index, token, logprob in zip(members, tokens.tolist(), drawn.tolist(), strict=True):
            turns[index].write(token, logprob)
