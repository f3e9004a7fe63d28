"""Log-probabilities of the trained tokens of sessions, in micro-batches of whole subtrees."""

import gc
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from transformers import GradientCheckpointingLayer

from rolltree.episodes.record import Session
from rolltree.errors import InputError, RunError
from rolltree.models.distribution import SamplingParams, choices_of, logits_of, score
from rolltree.models.hardware import OutOfMemory, to_host, within_memory
from rolltree.models.kept import prefix_hashes
from rolltree.models.kernels import recomputed
from rolltree.models.layers import Forwards, overriding
from rolltree.models.memory import CHUNK_LOGITS
from rolltree.models.microbatches import MicroBatch, PrefixKV, plan, plan_long
from rolltree.models.packed import fast_layers
from rolltree.models.policy import Policy
from rolltree.models.tree import Ints, Row
from rolltree.training.format_loss import Target, format_losses, restricted_tokens

log = logging.getLogger(__name__)

T = TypeVar("T")

# The logits that exist at one time, which for a large vocabulary outweigh all else.
_CPU_CHUNK_LOGITS = 4 << 20
_SMALLEST_BUDGET = 32
# Enough to keep a GPU busy. Larger pieces of a long row would only take more memory.
_PIECE_TOKENS = 4096


@dataclass(frozen=True)
class Chunk:
    indices: Ints
    """Which of the batch's trained tokens these are, counted through the sessions in order."""
    logprobs: Tensor
    entropy: Tensor


def budget_of(policy: Policy, asked: int | None) -> int:
    budget = asked or policy.batch_tokens
    return min(budget, policy.fitting_tokens or budget)


def halving(policy: Policy, budget: int, attempt: Callable[[int], T]) -> T:
    """`attempt(budget)`, with half the budget each time that memory runs out. The policy keeps the
    one that fits. Sharded ranks go in step, so none can start again on its own.
    """
    first, may_change = budget, not (policy.sharded or policy.deterministic)
    while True:
        is_last = not may_change or budget < 2 * _SMALLEST_BUDGET
        advice = f"Set train.micro_batch_tokens below {budget}"
        if may_change:
            advice = f"Not even {budget} tokens at a time fit. `rolltree plan` says what to change"
        try:
            with within_memory(advice):
                result = attempt(budget)
            break
        except OutOfMemory:
            if is_last:
                raise
        gc.collect()
        budget //= 2
    if budget < first:
        policy.fitting_tokens = budget
        log.warning(f"The device ran out of memory, so micro-batches now have {budget} tokens.")
    return result


class Scorer:
    def __init__(
        self,
        policy: Policy,
        sessions: Sequence[Session],
        budget: int | None,
        *,
        sharded: bool = False,
        keep: bool = False,
        taught: Sequence[tuple[float, bool]] = (),
        loss_scale: float = 1.0,
    ) -> None:
        """With `sharded` weights the ranks go in step, so micro-batches share no prefix.
        `keep` is for a pass without a gradient that another will repeat.
        `taught` has each session's format weight, and its `raises_taken`. With a weight,
        it adds to `format_loss` and its gradient, times `loss_scale`, along the way.
        """
        self._loss_scale = loss_scale
        self._policy, budget = policy, budget or policy.batch_tokens
        self._rows: list[Row] = []
        self._positions: list[Ints] = []
        self._choices: list[SamplingParams] = []
        self._restricted: list[dict[int, tuple[Target, float]]] = []
        self.format_loss = self.format_weight = 0.0
        tokens = [np.zeros(0, np.int64)]
        for session, (weight, raises_taken) in zip(
            sessions, chain(taught, repeat((0, False))), strict=False
        ):
            trained = np.flatnonzero(session.loss_mask)
            if not len(trained) or trained[0] == 0:
                raise InputError("a row needs a prompt, and then at least one token to train on.")
            row = policy.row(session.spans)
            # A token is predicted at the position before it. What follows the last is not needed.
            restricted = restricted_tokens(session, raises_taken) if weight else {}
            self._rows.append(row[: max([trained[-1], *restricted])])
            self._restricted.append({at - 1: (c, weight) for at, c in restricted.items()})
            self._positions.append(trained - 1)
            tokens.append(row.tokens[trained])
            self._choices += [c for span in session.spans if span.trained for c in choices_of(span)]
        self._tokens = np.concatenate(tokens)
        self._starts = np.cumsum([0, *map(len, self._positions)])
        self.row_tokens = sum(map(len, self._rows))
        self.micro_batches = [
            MicroBatch([i], 0, len(row), len(row), len(row) > budget)
            for i, row in enumerate(self._rows)
        ]
        # Even with checkpointing, what a row holds grows with its length. Only CUDA has a second
        # memory, the host's, for that to wait in.
        longest = max(map(len, self._rows), default=0)
        self._offload = policy.device.type == "cuda" and longest > 2 * budget
        if policy.on_tree and self._offload and not sharded:
            # One layer's activations exist at a time, and its backward pass needs thrice as much.
            piece = min(budget * policy.config.num_hidden_layers // 4, _PIECE_TOKENS)
            self.micro_batches = plan_long(self._rows, max(piece, budget))
        elif policy.on_tree and sessions:
            self.micro_batches = plan(self._rows, budget, prefixes=not sharded)
        vocabulary = policy.head.weight.shape[0]
        self._chunk_tokens = max(128, _CPU_CHUNK_LOGITS // vocabulary)
        if policy.device.type != "cpu":
            self._chunk_tokens = max(16, min(budget // 2, CHUNK_LOGITS // vocabulary))
        self.computed_tokens = sum(each.all_tokens for each in self.micro_batches)
        self.reused_tokens = 0
        """Of the computed tokens, those whose products were kept from an earlier pass."""
        self._fast, self._keep = fast_layers(policy), keep
        self._fused = self._fast.for_training()

    def chunks(self) -> Generator[Chunk, None, None]:
        """Call `backward` on a loss of each chunk. The decoder gets the sum, once a micro-batch."""
        vision = self._policy.vision
        try:
            yield from self._run_all(self.micro_batches, None)
            if vision:
                vision.backward()
        finally:
            if vision:
                vision.drop_graphs()

    def _run_all(self, works: Sequence[MicroBatch], parent: PrefixKV | None) -> Iterator[Chunk]:
        for work in works:
            dtype, keep = self._policy.attention_dtype, bool(work.children)
            kv = PrefixKV(parent, dtype, keep=keep, offload=self._offload)
            try:
                yield from self._run(work, kv)
            finally:
                kv.release()

    def _run(self, work: MicroBatch, kv: PrefixKV) -> Iterator[Chunk]:
        policy, size = self._policy, self._chunk_tokens
        rows = [self._rows[i][: work.stop] for i in work.rows]
        spans = {i: np.searchsorted(self._positions[i], [work.start, work.stop]) for i in work.rows}
        positions = [self._positions[i][first:last] for i, (first, last) in spans.items()]
        indices = np.concatenate([self._starts[i] + np.arange(*span) for i, span in spans.items()])
        restricted = [
            {
                at: target
                for at, target in self._restricted[i].items()
                if work.start <= at < work.stop
            }
            for i in work.rows
        ]
        needed = [np.array([*p, *r], np.int64) for p, r in zip(positions, restricted, strict=True)]
        is_trained = np.concatenate(
            [np.arange(len(n)) < len(p) for n, p in zip(needed, positions, strict=True)]
        )
        names = prefix_hashes(rows, work.start) if self._fast.keeps else []
        self.reused_tokens += self._fast.kept.count(names)
        checkpointed = work.checkpointed and torch.is_grad_enabled()
        with (
            overriding(self._fused),
            overriding(_checkpointed(policy, offload=self._offload) if checkpointed else {}),
            self._fast.tokens(names, read=True, write=self._keep),
        ):
            states, index = policy.states(rows, needed, work.start, kv)
        index, restricted_index = index[is_trained], index[~is_trained]

        leaf = states.detach().requires_grad_(states.requires_grad)
        for start in range(0, len(indices), size):
            part = slice(start, start + size)
            with overriding(self._fused), self._fast.logits(read=True, write=self._keep):
                chunks = list(self._read_out(leaf, index[part], indices[part]))
            yield from chunks
        targets = [target for found in restricted for target in found.values()]
        self.format_weight += sum(weight for _, weight in targets)
        with overriding(self._fused):
            for loss in format_losses(policy, leaf, restricted_index, targets, size):
                if loss.requires_grad:
                    (loss * self._loss_scale).backward()
                self.format_loss += loss.item()
        yield from self._run_all(work.children, kv)
        if summed := [(x, g) for x, g in [(states, leaf.grad), *kv.gradients()] if g is not None]:
            # Checkpointed layers run again here, and have to do just what they did before.
            with overriding(self._fused), self._fast.tokens(names, read=True, write=False):
                torch.autograd.backward([x for x, _ in summed], [g for _, g in summed])

    def _read_out(self, states: Tensor, index: Ints, indices: Ints) -> Iterator[Chunk]:
        policy = self._policy
        choices = [self._choices[i] for i in indices]
        for members, ids, logits in logits_of(policy, states, index, choices):
            tokens = policy.tensor(self._tokens[indices[members]])
            columns = tokens if ids is None else torch.searchsorted(ids, tokens)
            logprobs, entropy = score(logits, columns)
            if not logprobs.isfinite().all():
                raise RunError("a trained token has no finite log-probability under this model.")
            yield Chunk(indices[members], logprobs, entropy)


def _checkpointed(policy: Policy, *, offload: bool) -> Forwards:
    """transformers' own switch works only in training mode, which would turn dropout on."""

    def offloaded(forward: Any, *inputs: Any, **options: Any) -> Any:
        with saved_tensors_hooks(to_host, lambda saved: saved.to(policy.device)):
            return forward(*inputs, **options)

    layers = (m for m in policy.decoder.modules() if isinstance(m, GradientCheckpointingLayer))
    forwards: Forwards = {layer: recomputed(layer.forward) for layer in layers}
    return {k: partial(offloaded, f) for k, f in forwards.items()} if offload else forwards
