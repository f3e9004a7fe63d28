"""Group relative policy optimisation."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from rolltree.errors import InputError
from rolltree.rollout.scores import Groups, rewards_of, scored
from rolltree.training.algorithms.advantages import advantages
from rolltree.training.algorithms.protocol import (
    Scorer,
    Target,
    Targets,
    Tokens,
    token_weights,
    trained_sessions,
)
from rolltree.training.config import TrainConfig


@dataclass(frozen=True)
class Grpo:
    config: TrainConfig

    @property
    def needs_reference(self) -> bool:
        return self.config.kl > 0

    def targets(self, groups: Groups, scorer: Scorer) -> Targets:
        config, groups = self.config, scored(groups)
        episodes = [episode for group in groups for episode in group]
        for episode in episodes:
            if any(s.trained and s.logprobs is None for x in episode.sessions for s in x.spans):
                cause = "it was not sampled" if episode.token_exact else "it is not token-exact"
                raise InputError(f"GRPO cannot train on {episode.episode_id}: {cause}.")
        by_group = [advantages(rewards_of(group), scale=config.scale_rewards) for group in groups]
        each = zip(episodes, np.concatenate(by_group), token_weights(episodes, config), strict=True)
        rows = [
            Target(session, float(advantage), weight)
            for episode, advantage, weight in each
            if advantage or config.kl or config.entropy_bonus
            for session in trained_sessions(episode, config)
        ]
        if config.kl:
            reference = scorer.logprobs([row.session for row in rows], reference=True)
            rows = [replace(row, reference=r) for row, r in zip(rows, reference, strict=True)]
        flat = sum(not group.any() for group in by_group)
        return Targets(rows, {"groups": len(groups), "groups_without_variance": flat})

    def loss(self, tokens: Tokens) -> Tensor:
        config = self.config
        # Clipping bounds the move from the old weights. A sampler that was behind them is no
        # such move, and is made up for by a weight without a gradient.
        old = tokens.old_logprobs if config.importance_cap else tokens.sampled_logprobs
        ratio = (tokens.logprobs - old).exp()
        clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
        loss = -(ratio * tokens.advantage).minimum(clipped * tokens.advantage)
        if config.importance_cap:
            loss = loss * (old - tokens.sampled_logprobs).exp().clamp(max=config.importance_cap)
        if config.kl:
            gap = tokens.reference_logprobs - tokens.logprobs
            loss = loss + config.kl * (gap.exp() - gap - 1)
        return loss - config.entropy_bonus * tokens.entropy if config.entropy_bonus else loss
