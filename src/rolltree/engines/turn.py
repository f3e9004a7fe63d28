"""A request that is being generated, and the sampling of its next tokens."""

import math
from collections.abc import Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltree.engines.drafts import NGRAM, NgramDrafter
from rolltree.engines.protocol import Request
from rolltree.engines.reply_format import pattern_matcher
from rolltree.engines.truncation import without_tail
from rolltree.episodes.record import Origin, Sampling, Span
from rolltree.errors import RunError
from rolltree.models.distribution import SamplingParams, logits_of
from rolltree.models.grammar import GrammarMatcher
from rolltree.models.policy import Policy
from rolltree.models.tree import Ints


class _Token(NamedTuple):
    token: int
    logprob: float
    choice: SamplingParams | None  # None: forced


def _kind(token: _Token) -> tuple[bool, tuple[int, ...]] | None:
    """What the tokens of one span have in common."""
    return token.choice and (token.choice.allowed is None, token.choice.barred)


class Generation:
    def __init__(self, request: Request, policy: Policy, version: int) -> None:
        self.request = request
        self.row = policy.row(request.context)
        """The context, and what has been written."""
        self.max_length = len(self.row) + request.max_new_tokens
        self.choice: SamplingParams | None = None
        """What the next token is drawn from. None once the turn is over."""
        self.draft: list[int] = []
        self._random = np.random.default_rng(request.seed)
        self._uniforms: list[float] = []
        self._stop_ids, self._version = policy.chat.stop_ids, version
        self._format: GrammarMatcher | None = None
        if request.grammar:
            self._format = GrammarMatcher(request.grammar, policy.chat)
        elif request.reply_format:
            self._format = pattern_matcher(request.reply_format, policy.chat)
        self._output: list[_Token] = []
        self.tokens: list[int] = []
        self.stopped = False
        """The request's `should_stop` has ended the turn."""
        self._advance(0)

    def propose(self, drafts: NgramDrafter, most: int) -> None:
        """Draft only under plain sampling: a restriction may change from token to token."""
        if self.choice == SamplingParams(self.request.temperature) and not self._format:
            most = min(most, self.max_length - len(self.row) - 1)
            self.draft = drafts.propose(self.row.tokens[-NGRAM:].tolist(), most, self._stop_ids)

    def uniform(self, ahead: int) -> float:
        """The random number of a token to come. It does not depend on drafts or on other turns."""
        while len(self._uniforms) <= ahead:
            self._uniforms.append(min(self._random.random(), 1 - 1e-7))
        return self._uniforms[ahead]

    def accept(self, drawn: Sequence[tuple[int, float]], drafts: NgramDrafter) -> None:
        """Keep the sampled tokens, up to and including the first that differs from the draft."""
        known, before = len(self.tokens), self.row.tokens[-NGRAM:].tolist()
        for (token, logprob), guessed in zip(drawn, [*self.draft, None], strict=True):
            drafts.learn(before, token, logprob)
            before.append(token)
            self._output.append(_Token(token, logprob, self.choice))
            self.tokens.append(token)
            del self._uniforms[0]
            if self._should_stop() or token != guessed:
                break
        self.draft = []
        self._advance(known)

    def append(self, token: int, logprob: float) -> None:
        """Add a token that a server sampled."""
        self._output.append(_Token(token, logprob, self.choice))
        self.tokens.append(token)
        self._should_stop()
        self._advance(len(self.tokens) - 1)

    def spans(self) -> tuple[Span, ...]:
        if grammar := self.request.grammar:
            how = Sampling(self.request.temperature, self._version, grammar=grammar)
            values = tuple(token.logprob for token in self._output)
            return (Span(Origin.SAMPLED, tuple(self.tokens), values, how),)
        spans = []
        for kind, group in groupby(self._output, _kind):
            tokens, logprobs, choices = zip(*group, strict=True)
            if kind is None:
                spans.append(Span(Origin.FORCED, tokens))
                continue
            allowed = tuple(c.allowed for c in choices) if choices[0].allowed else None
            sampling = Sampling(self.request.temperature, self._version, allowed, choices[0].barred)
            spans.append(Span(Origin.SAMPLED, tokens, logprobs, sampling))
        return tuple(spans)

    def _should_stop(self) -> bool:
        self.stopped = bool(self.request.should_stop and self.request.should_stop(self.tokens))
        return self.stopped

    def _advance(self, known: int) -> None:
        """Append forced tokens, where only one is allowed. One forward pass then takes them all."""
        while (choice := self._next_choice()) and choice.allowed and len(choice.allowed) == 1:
            self._output.append(_Token(choice.allowed[0], 0.0, None))
            self.tokens.append(choice.allowed[0])
        self.choice = choice
        self.row = self.row.followed_by(self.tokens[known:])

    def _next_choice(self) -> SamplingParams | None:
        request, tokens = self.request, self.tokens
        if self.stopped:
            return None
        if len(tokens) >= request.max_new_tokens or (tokens and tokens[-1] in self._stop_ids):
            return None
        if request.restriction:
            allowed = request.restriction.allowed(tokens)
            return SamplingParams(request.temperature, allowed) if allowed else None
        if self._format:
            try:
                return SamplingParams(request.temperature, *self._format.next_ids(tokens))
            except RunError:
                # A client's schema that leads nowhere cuts its own turn, and not the whole batch.
                if request.grammar and tokens:
                    return None
                raise
        early = len(tokens) < request.min_new_tokens
        return SamplingParams(request.temperature, None, self._stop_ids if early else ())


def sample(
    policy: Policy, turns: Sequence[Generation], states: Tensor, index: Ints, drafts: NgramDrafter
) -> None:
    """`index` has, for each turn, the row in `states` of its last token and of each draft token."""
    pending = [(turn, ahead) for turn in turns for ahead in range(1 + len(turn.draft))]
    choices = [turn.choice for turn, _ in pending if turn.choice]
    drawn: dict[int, tuple[int, float]] = {}
    for members, ids, logits in logits_of(policy, states, index, choices):
        every = logits.softmax(-1)
        # Inverse CDF: one random number a token, where `multinomial` draws one for every id.
        # CUDA sums in parallel, so in float32 the sum could rise at an id that is barred.
        probs = without_tail(every, [pending[i][0].request for i in members])
        cdf = probs.to(torch.float64 if logits.is_cuda else logits.dtype).cumsum(-1)
        uniform = [[pending[i][0].uniform(pending[i][1])] for i in members]
        columns = torch.searchsorted(cdf, policy.tensor(uniform) * cdf[:, -1:], right=True)
        if any(greedy := [choices[i].temperature == 0 for i in members]):
            argmax = logits.argmax(-1, keepdim=True)
            columns = torch.where(policy.tensor(greedy)[:, None], argmax, columns)
        columns = columns.clamp_(max=logits.shape[1] - 1)  # Where a NaN has led the search.
        logprobs = every.gather(1, columns).log_()
        found = (columns if ids is None else ids[columns], logprobs, cdf[:, -1:])
        # The only wait for the device. Ids of up to 2**24 are exact in float32.
        tokens, values, totals = torch.cat([x.float() for x in found], 1).T.tolist()
        if not math.isfinite(sum(totals)):
            wider = ", or model.compute_dtype=float32" * (policy.compute_dtype == torch.float16)
            raise RunError(
                f"the model's logits are not finite. Try a lower train.learning_rate{wider}."
            )
        drawn |= zip(members, zip(map(int, tokens), values, strict=True), strict=True)
    results = (drawn[at] for at in range(len(pending)))
    for turn in turns:
        turn.accept(list(islice(results, 1 + len(turn.draft))), drafts)
