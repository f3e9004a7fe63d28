"""The update: a loss over targets, its gradient on the prefix tree, and the optimizer's step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rolltree.episodes.record import Origin, Session, Span
from rolltree.errors import RunError
from rolltree.models.policy import Policy, within_memory
from rolltree.rollout.scores import Groups
from rolltree.training.algorithms.protocol import Algorithm, Target, Tokens, trained_sessions
from rolltree.training.balance import deal
from rolltree.training.config import TrainConfig
from rolltree.training.layout import Layout, by_kind, is_shard
from rolltree.training.scoring import Batch

Metrics = dict[str, float | None]

_MEMORY_KEY = "train.micro_batch_tokens"


@dataclass(frozen=True)
class _Seen:
    """What one rank's rows showed. Each array is (trained tokens,)."""

    loss: np.ndarray
    entropy: np.ndarray
    gap: np.ndarray
    row_tokens: int
    computed_tokens: int


class Trainer:
    """Every rank is given the whole batch, and computes its own groups of it."""

    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        config: TrainConfig,
        layout: Layout | None = None,
    ) -> None:
        self.policy, self.algorithm, self._config = policy, algorithm, config
        self.layout = layout or Layout(policy)
        self.ranks = self.layout.ranks
        self.weights = policy.trainable()
        self.reference = {
            name: weight.detach().clone()
            for name, weight in self.weights.items()
            if algorithm.needs_reference
        }
        self.optimizer = torch.optim.AdamW(
            [{"params": kind} for kind in by_kind(self.weights.values())],
            weight_decay=config.weight_decay,
            fused=policy.device.type in ("cpu", "cuda"),
        )
        self._groups: Groups = ()
        self._old: Tensor | None = None

    def update(self, groups: Groups, learning_rate: float) -> Metrics:
        """Train on one batch. The metrics are those of its first update."""
        metrics: Metrics = {}
        self._groups = groups
        try:
            for _ in range(self._config.updates_per_batch):
                targets = self.algorithm.targets(groups, self)
                if not targets.rows:
                    return self._measure(groups) | targets.metrics
                measured = self.backward(targets.rows)
                measured["grad_norm"] = self._step(learning_rate)
                metrics = metrics or measured | targets.metrics
        finally:
            self._groups, self._old = (), None
        return metrics

    def backward(self, rows: Sequence[Target]) -> Metrics:
        """Add the gradient of this rank's rows to the weights' gradients."""
        with self._own_batch([row.session for row in rows]) as (own, batch):
            seen = self._backward([rows[i] for i in own], batch) if batch else None
        every = [part for part in self.ranks.gather(seen) if part]
        signed = np.concatenate([part.gap for part in every])
        gaps = np.abs(signed[~np.isnan(signed)])
        row_tokens = sum(part.row_tokens for part in every)
        computed = [part.computed_tokens for part in every]
        metrics: Metrics = {
            "loss": sum(part.loss.sum().item() for part in every),
            "entropy": np.concatenate([part.entropy for part in every]).mean().item(),
            "logprob_gap": gaps.mean().item() if len(gaps) else None,
            "max_logprob_gap": gaps.max().item() if len(gaps) else None,
            "trained_tokens": len(signed),
            "row_tokens": row_tokens,
            "computed_tokens": sum(computed),
            "shared_token_ratio": row_tokens / sum(computed),
        }
        if (cap := self._config.importance_cap) and len(gaps):
            metrics["capped_tokens"] = int((signed > math.log(cap)).sum())
        if self.ranks.size > 1:
            metrics["rank_imbalance"] = max(computed) * self.ranks.size / sum(computed)
        return metrics

    def logprobs(self, sessions: Sequence[Session], *, reference: bool = False) -> list[np.ndarray]:
        weights = self._reference_weights() if reference else nullcontext()
        with torch.no_grad(), weights, self._own_batch(sessions) as (own, batch):
            found = dict(zip(own, batch.logprobs() if batch else (), strict=True))
        every = {i: values for part in self.ranks.gather(found) for i, values in part.items()}
        return [every[i] for i in range(len(sessions))]

    def _backward(self, rows: Sequence[Target], batch: Batch) -> _Seen:
        per_token = [
            np.concatenate([_sampled_logprobs(row.session) for row in rows]),
            np.concatenate([_reference_logprobs(row) for row in rows]),
            np.repeat([row.advantage for row in rows], batch.sizes),
            np.repeat([row.weight for row in rows], batch.sizes),
        ]
        known = self.policy.tensor(np.stack(per_token).astype(np.float32))
        seen = torch.zeros_like(known[:3])
        for chunk in batch.chunks():
            index = self.policy.tensor(chunk.indices)
            sampled, reference, advantage, weight = known[:, index]
            old = chunk.logprobs.detach() if self._old is None else self._old[index]
            tokens = Tokens(chunk.logprobs, chunk.entropy, sampled, old, reference, advantage)
            loss = weight * self.algorithm.loss(tokens)
            if loss.requires_grad:
                loss.sum().backward()
            seen[:, index] = torch.stack([loss, chunk.entropy, chunk.logprobs]).detach()
        if self._groups and self._old is None:
            self._old = seen[2].clone()
        seen[2] -= known[0]
        losses, entropies, gaps = seen.cpu().numpy()
        return _Seen(losses, entropies, gaps, batch.row_tokens, batch.computed_tokens)

    @contextmanager
    def _own_batch(self, sessions: Sequence[Session]) -> Iterator[tuple[list[int], Batch | None]]:
        """Which of the sessions fall to this rank, and their batch if there are any."""
        policy, ranks, sharded = self.policy, self.ranks, self.layout.sharded
        budget = self._config.micro_batch_tokens
        with ranks.together():
            owners = deal(policy, self._groups, sessions, ranks.size)
            own = [index for index, owner in enumerate(owners) if owner == ranks.rank]
            mine = [sessions[index] for index in own]
            batch = Batch(policy, mine, budget, sharded=sharded) if own else None
        passes = ranks.gather(batch.passes if batch else 0) if sharded else None
        with ranks.lockstep() if sharded else ranks.together(), within_memory(_MEMORY_KEY):
            yield own, batch
            for _ in range(max(passes) - passes[ranks.rank] if passes else 0):
                self._idle_pass()

    def _idle_pass(self) -> None:
        """Each pass of any rank needs every rank's shards, so those that are done go on with it."""
        token = self.policy.chat.stop_ids[:1]
        row = Session((Span(Origin.PROMPT, token), Span(Origin.DEMONSTRATED, token)))
        for chunk in Batch(self.policy, [row], 2, sharded=True).chunks():
            if chunk.logprobs.requires_grad:
                (0 * chunk.logprobs.sum()).backward()

    def _step(self, learning_rate: float) -> float:
        with self.ranks.lockstep(), within_memory(_MEMORY_KEY):
            self.layout.sum_gradients()
            kinds = by_kind(w for w in self.weights.values() if w.grad is not None)
            norm = torch.stack([_gradient_norm(kind) for kind in kinds]).norm()
        if not norm.isfinite():
            raise RunError("the gradient is not finite. Try a lower train.learning_rate.")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        with self.ranks.lockstep(), within_memory(_MEMORY_KEY):
            for kind in kinds:
                torch.nn.utils.clip_grads_with_norm_(kind, self._config.max_grad_norm, norm)
            try:
                self.optimizer.step()
            finally:
                # Also after half a step, so that no checkpoint takes these for the old weights.
                self.policy.weights_changed()
        self.optimizer.zero_grad()
        return norm.item()

    @torch.no_grad()
    def _measure(self, groups: Groups) -> Metrics:
        """There is nothing to learn. One episode still shows the entropy, and so a collapse."""
        episodes = (trained_sessions(e, self._config) for group in groups for e in group)
        rows = [Target(session, 0.0, 0.0) for session in next(filter(None, episodes))]
        return self.backward(rows) | {"grad_norm": 0.0, "trained_tokens": 0}

    @contextmanager
    def _reference_weights(self) -> Iterator[None]:
        @torch.no_grad()
        def swap() -> None:
            # In place, as FSDP keeps its own view of each shard's memory.
            for name, weight in self.weights.items():
                current = weight.clone()
                weight.copy_(self.reference[name])
                self.reference[name] = current
            if self.policy.vision:
                self.policy.vision.forget(weights_changed=True)

        swap()
        try:
            yield
        finally:
            swap()


def _gradient_norm(weights: Sequence[Tensor]) -> Tensor:
    norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
    return norm.full_tensor() if is_shard(norm) else norm  # type: ignore[attr-defined]


def _sampled_logprobs(session: Session) -> list[float]:
    trained = [span for span in session.spans if span.trained]
    return [lp for span in trained for lp in span.logprobs or [np.nan] * len(span.tokens)]


def _reference_logprobs(row: Target) -> np.ndarray:
    return np.full(row.session.trained_tokens, np.nan) if row.reference is None else row.reference
