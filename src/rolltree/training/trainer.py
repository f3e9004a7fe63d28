"""Forward and backward over a batch of episodes, on every rank, and the optimizer's step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltree.algorithms.batch import Loss, TrainingSample, is_tokenwise
from rolltree.config.train import TrainConfig
from rolltree.episodes.record import Episode, Origin, Session, Span
from rolltree.errors import InputError, RunError
from rolltree.models.hardware import within_memory
from rolltree.models.packed import fast_layers
from rolltree.models.policy import Policy
from rolltree.training.loss_inputs import (
    ChunkLoss,
    call_loss,
    loss_inputs,
    on_chunks,
    select,
    surrogate_loss,
)
from rolltree.training.parallelism import Parallelism, assign_groups_to_ranks, by_kind, is_shard
from rolltree.training.reference_cache import ReferenceCache
from rolltree.training.scoring import Scorer, budget_of, halving

_OPTIMIZER_ADVICE = "Set a lower model.lora_rank above 0, or train.parallel=fsdp under torchrun"
_LARGE_RATE = 0.1
# Past this, the product of a few layers overflows float32 when a norm squares it.
_LARGEST_WEIGHT = 1e3
# In float16, what the loss is scaled to give its heaviest token: first, and after each overflow.
_SCALED_WEIGHTS = (32, 1, 1 / 32, 1 / 1024)


class _Scores(NamedTuple):
    logprobs: Tensor  # (trained tokens,)
    entropy: Tensor
    metrics: dict[str, Any]


class Trainer:
    """Every rank is given the whole batch, and computes its own groups of it."""

    def __init__(
        self, policy: Policy, config: TrainConfig, parallelism: Parallelism | None = None
    ) -> None:
        self.policy, self._config = policy, config
        self.parallelism = parallelism or Parallelism(policy)
        self.ranks = self.parallelism.ranks
        self.weights = policy.trainable()
        self.reset(keep_reference=policy.has_adapter)

    def reset(self, *, keep_reference: bool) -> None:
        self.reference = {n: w.detach().clone() for n, w in self.weights.items() if keep_reference}
        self.reference_cache = ReferenceCache()
        self.optimizer = torch.optim.AdamW(
            [{"params": kind} for kind in by_kind(self.weights.values())],
            betas=(self._config.adam_beta1, self._config.adam_beta2),
            weight_decay=self._config.weight_decay,
            fused=self.policy.device.type in ("cpu", "cuda"),
        )
        self.optimizer.zero_grad()

    @torch.no_grad()
    def logprobs(self, episodes: Sequence[Episode], *, reference: bool = False) -> list[np.ndarray]:
        self.policy.take_back_memory()
        with self._reference_weights() if reference else nullcontext():
            values = self._forward(episodes).logprobs.cpu().numpy()
        return np.split(values, np.cumsum([e.trained_tokens for e in episodes]))[:-1]

    def forward_backward(self, batch: Sequence[TrainingSample], loss: Loss) -> dict[str, Any]:
        samples, inputs = loss_inputs(batch, self.policy.device)
        episodes = [sample.episode for sample in samples]
        formats = [(sample.format_weight, sample.raises_taken) for sample in samples]
        learns = bool(inputs.weights.any()) or any(weight for weight, _ in formats)
        try:
            if is_tokenwise(loss):
                chunk_loss = on_chunks(loss, inputs)
            else:
                with torch.no_grad():
                    scores = self._forward(episodes, keep=True)
                chunk_loss = surrogate_loss(loss, select(inputs, slice(None), *scores[:2]))
            with torch.set_grad_enabled(learns):
                if learns:
                    scores = self._add_gradient(episodes, chunk_loss, formats, inputs.weights)
                else:
                    scores = self._forward(episodes, None, formats)
            value, own = call_loss(loss, select(inputs, slice(None), *scores[:2]))
        except BaseException:
            self.optimizer.zero_grad()  # Part of a batch's gradient must never be applied.
            raise
        gaps = scores.logprobs - inputs.sampled_logprobs
        gaps = gaps[~(gaps.isnan() | inputs.replayed)]
        metrics = {
            "loss": value.item(),
            "entropy": scores.entropy.mean().item(),
            "logprob_gap": gaps.abs().mean().item() if len(gaps) else None,
            "max_logprob_gap": gaps.abs().max().item() if len(gaps) else None,
            "trained_tokens": len(scores.logprobs) if learns else 0,
        }
        return metrics | scores.metrics | own

    def optim_step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. Without a gradient, nothing changes."""
        fast_layers(self.policy).forget()
        if not any(self.ranks.gather(any(w.grad is not None for w in self.weights.values()))):
            return 0.0
        try:
            with self.ranks.collective(), within_memory(_OPTIMIZER_ADVICE):
                self.parallelism.sum_gradients()
                kinds = by_kind(w for w in self.weights.values() if w.grad is not None)
                norm = torch.stack([_norm([w.grad for w in kind]) for kind in kinds]).norm()
            if not norm.isfinite():
                raise RunError(
                    "the gradient is not finite. Lower train.learning_rate, or the rewards."
                )
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            guard = self._undone_if_diverged(learning_rate)
            with guard, self.ranks.collective(), within_memory(_OPTIMIZER_ADVICE):
                for kind in kinds:
                    torch.nn.utils.clip_grads_with_norm_(kind, self._config.max_grad_norm, norm)
                # First, so that no checkpoint takes half a step for the old weights.
                self.policy.weights_changed()
                self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return norm.item()

    def _add_gradient(
        self,
        episodes: Sequence[Episode],
        loss: ChunkLoss,
        formats: Sequence[tuple[float, bool]],
        token_weights: Tensor,
    ) -> _Scores:
        """The gradient of earlier calls is set aside, so that a pass can start again from zero.

        float16 loses small gradients unless the loss is scaled up. A pass that overflows is
        repeated with a lower scale, so no step is skipped, and a checkpoint needs no scale.
        """
        weights, scales = list(self.weights.values()), [1.0]
        earlier = [weight.grad for weight in weights]
        if self.policy.compute_dtype == torch.float16:
            heaviest = max(token_weights.abs().max().item(), *(weight for weight, _ in formats))
            scales = [2.0 ** round(math.log2(target / heaviest)) for target in _SCALED_WEIGHTS]
        for scale in scales:
            scores = self._forward(episodes, loss, formats, loss_scale=scale)
            if scale == scales[-1] or self._gradient_is_finite():
                break
        for weight, before in zip(weights, earlier, strict=True):
            if weight.grad is not None and scale != 1:
                weight.grad /= scale
            if before is not None:
                weight.grad = before if weight.grad is None else before.add_(weight.grad)
        return scores

    def _gradient_is_finite(self) -> bool:
        grads: list[Any] = [w.grad for w in self.weights.values() if w.grad is not None]
        norm = _norm([grad.to_local() if is_shard(grad) else grad for grad in grads])
        return all(self.ranks.gather(bool(norm.isfinite())))

    def _forward(
        self,
        episodes: Sequence[Episode],
        loss: ChunkLoss | None = None,
        formats: Sequence[tuple[float, bool]] = (),
        *,
        keep: bool = False,
        loss_scale: float = 1.0,
    ) -> _Scores:
        """Score all the trained tokens. With a `loss`, its gradient replaces the weights' own."""
        policy, ranks, sharded = self.policy, self.ranks, self.parallelism.sharded
        policy.take_back_memory()
        budget = budget_of(policy, self._config.micro_batch_tokens)
        rows = [(e.group_id, s) for e in episodes for s in e.sessions if s.trained_tokens]
        by_episode = zip(episodes, formats or [(0.0, False)] * len(episodes), strict=True)
        by_row = [own for e, own in by_episode for s in e.sessions if s.trained_tokens]
        with ranks.propagate_errors():
            owners = assign_groups_to_ranks(policy, rows, ranks.size)
            own = [i for i, owner in enumerate(owners) if owner == ranks.rank]
            sessions, taught = [rows[i][1] for i in own], [by_row[i] for i in own]
            scorer_for = partial(
                Scorer,
                policy,
                sessions,
                sharded=sharded,
                keep=keep,
                taught=taught,
                loss_scale=loss_scale,
            )
            first = scorer_for(budget)
        owners = np.repeat(owners, [session.trained_tokens for _, session in rows])
        in_batch = policy.tensor(np.flatnonzero(owners == ranks.rank))
        passes = max(ranks.gather(len(first.micro_batches))) if sharded else 0
        found = torch.zeros(2, len(owners), device=policy.device)

        def score(tokens: int) -> Scorer:
            scorer = first if tokens == budget else scorer_for(tokens)
            if loss:
                self.optimizer.zero_grad()
            with closing(scorer.chunks()) as chunks:
                for chunk in chunks:
                    index = in_batch[policy.tensor(chunk.indices)]
                    if loss and (value := loss(index, chunk.logprobs, chunk.entropy)).requires_grad:
                        (value * loss_scale).backward()
                    found[:, index] = torch.stack([chunk.logprobs, chunk.entropy]).detach()
            for _ in range(passes - len(scorer.micro_batches)):
                self._idle_micro_batch()
            return scorer

        with ranks.collective() if sharded else ranks.propagate_errors():
            scorer = halving(policy, budget, score)
        counts = ranks.gather((scorer.row_tokens, scorer.computed_tokens))
        row_tokens, computed = zip(*counts, strict=True)
        metrics: dict[str, Any] = {"row_tokens": sum(row_tokens), "computed_tokens": sum(computed)}
        metrics["shared_token_ratio"] = sum(row_tokens) / max(sum(computed), 1)
        metrics["reused_tokens"] = sum(ranks.gather(scorer.reused_tokens))
        if any(weight for weight, _ in formats):
            total, weight = np.sum(ranks.gather((scorer.format_loss, scorer.format_weight)), 0)
            metrics["format_loss"] = float(total / weight) if weight else None
        if ranks.size > 1:
            found = torch.stack(ranks.gather(found.cpu())).sum(0).to(policy.device)
            metrics["rank_imbalance"] = max(computed) * ranks.size / max(sum(computed), 1)
        return _Scores(found[0], found[1], metrics)

    @contextmanager
    def _undone_if_diverged(self, learning_rate: float) -> Iterator[None]:
        """AdamW moves a weight by about the rate at most, so only a large rate can make a model
        overflow in one step. Only then is it worth a copy of the weights.
        """
        if learning_rate * max(1, self._config.weight_decay) < _LARGE_RATE:
            yield
            return
        state, version = self.optimizer.state, self.policy.version
        weights = {weight: weight.detach().clone() for weight in self.weights.values()}
        moments = {w: {k: x.clone() for k, x in own.items()} for w, own in state.items()}
        yield
        with torch.no_grad():
            norms = torch.stack([_norm(kind, math.inf) for kind in by_kind(weights)])
            earlier = torch.stack([_norm(kind, math.inf) for kind in by_kind(weights.values())])
            if (norms < 2 * earlier.clamp(min=_LARGEST_WEIGHT / 2)).all():
                return
            for weight, before in weights.items():
                weight.copy_(before)
        state.clear()
        state.update(moments)
        self.policy.version = version
        raise RunError(
            f"a step at the rate {learning_rate:g} made the weights overflow, and was undone. "
            "Set a lower train.learning_rate or train.weight_decay, and go on with --resume."
        )

    def _idle_micro_batch(self) -> None:
        """Under FSDP each forward pass needs every rank's shards, so idle ranks join in."""
        token = self.policy.chat.stop_ids[:1]
        row = Session((Span(Origin.PROMPT, token), Span(Origin.DEMONSTRATED, token)))
        for chunk in Scorer(self.policy, [row], 2, sharded=True).chunks():
            if chunk.logprobs.requires_grad:
                (0 * chunk.logprobs.sum()).backward()

    @contextmanager
    def _reference_weights(self) -> Iterator[None]:
        if not self.reference:
            raise InputError(
                "there are no reference weights: a whole model is copied only on request. "
                "Set train.kl, or call reset(keep_reference=True)."
            )

        def swap() -> None:
            # In place, as FSDP keeps its own view of each shard's memory.
            for name, weight in self.weights.items():
                current = weight.clone()
                weight.copy_(self.reference[name])
                self.reference[name] = current
            if self.policy.vision:
                self.policy.vision.weights_changed()

        with fast_layers(self.policy).other_weights():
            swap()
            try:
                yield
            finally:
                swap()


def _norm(tensors: Sequence[Any], order: float = 2.0) -> Tensor:
    norm = torch.nn.utils.get_total_norm(tensors, order)
    return norm.full_tensor() if is_shard(norm) else norm  # type: ignore[attr-defined]
