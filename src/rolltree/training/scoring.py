"""Log-probabilities of the trained tokens of sessions, in micro-batches of whole subtrees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from rolltree.episodes.record import Session
from rolltree.errors import InputError, RunError
from rolltree.models.distribution import Choice, choices_of, logits_of, score
from rolltree.models.fused import fused_forwards
from rolltree.models.overrides import Forwards, overriding
from rolltree.models.passes import Pass, Trunks, plan
from rolltree.models.policy import Policy
from rolltree.models.tree import Ints, Row

# The logits that exist at one time, which for a large vocabulary outweigh all else.
_CHUNK_LOGITS = {"cpu": 4 << 20}
_ACCELERATOR_CHUNK_LOGITS = 128 << 20


@dataclass(frozen=True)
class Chunk:
    indices: Ints
    """Which of the batch's trained tokens these are, counted through the sessions in order."""
    logprobs: Tensor
    entropy: Tensor


class Batch:
    def __init__(
        self, policy: Policy, sessions: Sequence[Session], budget: int, *, sharded: bool = False
    ) -> None:
        """`sharded` weights are whole only inside their layer's own call, so nothing is fused.
        All ranks then take their passes in step, each forward and backward, so there are no trunks.
        """
        self._policy = policy
        self._rows: list[Row] = []
        self._places: list[Ints] = []
        self._choices: list[Choice] = []
        tokens = []
        for session in sessions:
            trained = np.flatnonzero(session.loss_mask)
            if not len(trained) or trained[0] == 0:
                raise InputError("a row needs a prompt, and then at least one token to train on.")
            row = policy.row(session.spans)
            # A token is predicted at the place before it, and what follows the last is not needed.
            self._rows.append(row[: trained[-1]])
            self._places.append(trained - 1)
            tokens.append(row.tokens[trained])
            self._choices += [c for span in session.spans if span.trained for c in choices_of(span)]
        self._tokens = np.concatenate(tokens)
        self.sizes = [len(places) for places in self._places]
        self._starts = np.cumsum([0, *self.sizes])
        self.row_tokens = sum(map(len, self._rows))
        self._passes = [
            Pass([i], 0, len(row), len(row), len(row) > budget) for i, row in enumerate(self._rows)
        ]
        if policy.on_tree:
            self._passes = plan(self._rows, budget, trunks=not sharded)
        self.passes = len(self._passes)
        self.computed_tokens = sum(each.all_tokens for each in self._passes)
        self._fused = {} if sharded else fused_forwards(policy.decoder)
        self._fused_head = fused_forwards(policy.head) if policy.on_tree else {}

    def chunks(self) -> Iterator[Chunk]:
        """Call `backward` on a loss of each chunk. The layers below get its sum, once a pass."""
        for each in self._passes:
            yield from self._run(each, None)
        if self._policy.vision:
            self._policy.vision.backward()

    @torch.no_grad()
    def logprobs(self) -> list[np.ndarray]:
        values = np.empty(len(self._tokens))
        for chunk in self.chunks():
            values[chunk.indices] = chunk.logprobs.cpu().numpy()
        return np.split(values, self._starts[1:-1])

    def _run(self, work: Pass, below: Trunks | None) -> Iterator[Chunk]:
        policy, trunks = self._policy, Trunks(below, keep=bool(work.above))
        rows = [self._rows[i][: work.stop] for i in work.rows]
        spans = {i: np.searchsorted(self._places[i], [work.start, work.stop]) for i in work.rows}
        places = [self._places[i][first:last] for i, (first, last) in spans.items()]
        indices = np.concatenate([self._starts[i] + np.arange(*span) for i, span in spans.items()])
        again = _checkpointed(policy) if work.checkpointed and torch.is_grad_enabled() else {}
        with overriding(self._fused), overriding(again):
            states, index = policy.states(rows, places, work.start, trunks)

        leaf = states.detach().requires_grad_(states.requires_grad)
        most = _CHUNK_LOGITS.get(policy.device.type, _ACCELERATOR_CHUNK_LOGITS)
        size = max(128, most // policy.head.weight.shape[0])
        for start in range(0, len(indices), size):
            part = slice(start, start + size)
            with overriding(self._fused_head):
                chunks = list(self._read_out(leaf, index[part], indices[part]))
            yield from chunks
        for above in work.above:
            yield from self._run(above, trunks)
        if summed := [
            (x, g) for x, g in [(states, leaf.grad), *trunks.gradients()] if g is not None
        ]:
            # Checkpointed layers run again here, and have to do just what they did before.
            with overriding(self._fused):
                torch.autograd.backward([x for x, _ in summed], [g for _, g in summed])
        trunks.release()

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


def _checkpointed(policy: Policy) -> Forwards:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    layers = (m for m in policy.decoder.modules() if isinstance(m, GradientCheckpointingLayer))
    return {layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers}
