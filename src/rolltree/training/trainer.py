"""The update: a loss over targets, its gradient on the prefix tree, and the optimizer's step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from rolltree.episodes.record import Session
from rolltree.errors import RunError
from rolltree.models.policy import Policy, within_memory
from rolltree.rollout.scores import Groups
from rolltree.training.algorithms.protocol import Algorithm, Target, Tokens, trained_sessions
from rolltree.training.config import TrainConfig
from rolltree.training.scoring import Batch


class Trainer:
    def __init__(self, policy: Policy, algorithm: Algorithm, config: TrainConfig) -> None:
        self.policy, self.algorithm, self._config = policy, algorithm, config
        self.weights = policy.trainable()
        self.reference = {
            name: weight.detach().clone()
            for name, weight in self.weights.items()
            if algorithm.needs_reference
        }
        self.optimizer = torch.optim.AdamW(
            self.weights.values(),
            weight_decay=config.weight_decay,
            fused=policy.device.type in ("cpu", "cuda"),
        )

    @within_memory("train.micro_batch_tokens")
    def update(self, groups: Groups, learning_rate: float) -> dict[str, float | None]:
        """Train on one batch. The metrics are those of its first update."""
        metrics: dict[str, float | None] = {}
        for _ in range(self._config.updates_per_batch):
            targets = self.algorithm.targets(groups, self)
            if not targets.rows:
                return self._measure(groups) | targets.metrics
            measured = self.backward(targets.rows)
            measured["grad_norm"] = self._step(learning_rate)
            metrics = metrics or measured | targets.metrics
        return metrics

    def backward(self, rows: Sequence[Target]) -> dict[str, float | None]:
        """Add the gradient of the rows' loss to the weights' gradients."""
        batch = Batch(self.policy, [row.session for row in rows], self._config.micro_batch_tokens)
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
            tokens = Tokens(chunk.logprobs, chunk.entropy, sampled, reference, advantage)
            loss = weight * self.algorithm.loss(tokens)
            if loss.requires_grad:
                loss.sum().backward()
            seen[:, index] = torch.stack([loss, chunk.entropy, chunk.logprobs - sampled]).detach()
        gaps = seen[2][~seen[2].isnan()].abs()
        return {
            "loss": seen[0].sum().item(),
            "entropy": seen[1].mean().item(),
            "logprob_gap": gaps.mean().item() if len(gaps) else None,
            "max_logprob_gap": gaps.max().item() if len(gaps) else None,
            "trained_tokens": sum(batch.sizes),
            "row_tokens": batch.row_tokens,
            "computed_tokens": batch.computed_tokens,
            "shared_token_ratio": batch.row_tokens / batch.computed_tokens,
        }

    def logprobs(self, sessions: Sequence[Session], *, reference: bool = False) -> list[np.ndarray]:
        with self._reference_weights() if reference else nullcontext():
            return Batch(self.policy, sessions, self._config.micro_batch_tokens).logprobs()

    def _step(self, learning_rate: float) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self._config.max_grad_norm)
        if not norm.isfinite():
            raise RunError("the gradient is not finite. Try a lower train.learning_rate.")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.policy.weights_changed()
        return norm.item()

    @torch.no_grad()
    def _measure(self, groups: Groups) -> dict[str, float | None]:
        """There is nothing to learn. One episode still shows the entropy, and so a collapse."""
        episodes = (trained_sessions(e, self._config) for group in groups for e in group)
        rows = [Target(session, 0.0, 0.0) for session in next(filter(None, episodes))]
        return self.backward(rows) | {"grad_norm": 0.0, "trained_tokens": 0}

    @contextmanager
    def _reference_weights(self) -> Iterator[None]:
        def swap() -> None:
            for name, weight in self.weights.items():
                weight.data, self.reference[name] = self.reference[name], weight.data
            if self.policy.vision:
                self.policy.vision.forget(weights_changed=True)

        swap()
        try:
            yield
        finally:
            swap()


def _sampled_logprobs(session: Session) -> list[float]:
    trained = [span for span in session.spans if span.trained]
    return [lp for span in trained for lp in span.logprobs or [np.nan] * len(span.tokens)]


def _reference_logprobs(row: Target) -> np.ndarray:
    return np.full(row.session.trained_tokens, np.nan) if row.reference is None else row.reference
