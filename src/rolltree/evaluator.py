"""A config's model, environment and tasks, without an optimizer. `Learner` adds that."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from rolltree._util.interrupts import run_to_end
from rolltree._util.lazy import collector_paused
from rolltree._util.usercode import forget_changed_files
from rolltree.agents.variables import withheld_from_children
from rolltree.config import Config
from rolltree.envs.grading.live_episode import TrainerState
from rolltree.envs.protocol import LearnedReward
from rolltree.envs.registry import is_url
from rolltree.episodes import Episode, EpisodeStore
from rolltree.errors import InputError
from rolltree.models.config import ModelConfig
from rolltree.rollout.collect import collect
from rolltree.rollout.faults import unfinished_last
from rolltree.rollout.group_rewards import build_group_reward
from rolltree.rollout.samplers import ModelSampler, TurnSampler
from rolltree.rollout.schedule import PromptGroup
from rolltree.rollout.scores import evaluation_metrics, without_tokens
from rolltree.rollout.setup import PolicyName, other_sampler, prepare_setup, window_size
from rolltree.rollout.tasks import TaskPlan
from rolltree.training.ranks import joined

Played = list[list[Episode]]

_EPISODES_A_FILE = 1024


class Evaluator:
    """Every rank calls each method with the same arguments, plays its share, and gets it all."""

    def __init__(
        self,
        config: Config,
        model: ModelConfig,
        plan: TaskPlan,
        folder: Path,
        policies: Iterable[PolicyName],
        *,
        training: bool = False,
        server: TurnSampler | None = None,
    ) -> None:
        """`policies` are checked at once, and weights are loaded only if "model" is among them.
        `server` plays the policy "endpoint", which leaves `[endpoint]` to a judge or a condenser.
        """
        self.config, self.plan, self._step = config, plan, 0
        forget_changed_files()
        with ExitStack() as stack:
            self._ranks = ranks = stack.enter_context(joined())
            with ranks.propagate_errors():
                build_setup = prepare_setup(config) if config.has_env else None
                self._group_reward = build_group_reward(
                    config.group_reward, config.endpoint, config.rollout.tool_seconds
                )
                others = (name for name in policies if name != "model")
                self._samplers = {name: server or other_sampler(config, name) for name in others}
            # torch takes seconds to import, so the checks above come first.
            with collector_paused():
                from rolltree.models.loading import load_chat, model_limit
                from rolltree.training.backends import open_backend

            if "model" in policies:
                opened = open_backend(config, model, ranks, folder, training=training)
                self._backend = stack.enter_context(opened)
                self._policy = self._backend.policy
            with ranks.propagate_errors():
                if "model" in policies:
                    self.chat, limit = self._policy.chat, self._policy.max_tokens
                else:
                    self.chat, limit = load_chat(model), model_limit(model)
                self.window = window_size(config, limit)
                self.setup = build_setup(self.chat, limit) if build_setup else None
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leave the other ranks, and take the adapters off any vLLM servers."""
        self._stack.close()

    def score(
        self,
        policy: PolicyName,
        episodes: int,
        store: EpisodeStore | None,
        done: Callable[[], None],
        steps_done: int = 0,
    ) -> dict[str, Any]:
        config, ranks, settings = self.config, self._ranks, self.config.eval
        prompts = self.plan.evaluation_groups(config.eval_seed, episodes, settings.samples)
        prompts = self._after_steps(prompts, steps_done)
        groups: Played = []
        size = max(1, _EPISODES_A_FILE // prompts[0].size)
        with self._sampler(policy, settings.temperature, evaluating=True) as sampler:
            for part, start in enumerate(range(0, len(prompts), size)):
                these = prompts[start : start + size]
                played = self._reviewed(self._gathered(self._play(sampler, these, done)), None)
                # A group may be one episode, so here a crash is ranked among all that were played.
                by_part = groupby((e for group in played for e in group), lambda e: e.environment)
                stored = [
                    e for _, own in by_part for e in unfinished_last([*own], priced_too=False)
                ]
                for _ in range(len(stored) - sum(group.size for group in ranks.shard(these))):
                    done()
                if store is not None:
                    ranks.on_rank_zero(partial(store.append, stored, part))
                light = map(without_tokens, stored)
                groups += [list(group) for _, group in groupby(light, lambda e: e.group_id)]
        parts = self.plan.parts.items()
        totals = {name: len(p.held_out.distinct) if p.held_out else None for name, p in parts}
        truncated = policy == "model" and (settings.top_k or settings.top_p < 1)
        return evaluation_metrics(groups, totals) | {
            "held_out": self.plan.is_held_out,
            "temperature": settings.temperature if policy in ("model", "endpoint") else None,
            "legal_actions_only": config.eval_is_constrained and policy != "endpoint",
            "token_exact": policy != "endpoint",
            **({"top_k": settings.top_k, "top_p": settings.top_p} if truncated else {}),
        }

    @contextmanager
    def _sampler(
        self, policy: PolicyName, temperature: float, *, evaluating: bool = False
    ) -> Iterator[TurnSampler]:
        """The model's sampler samples from the weights as they are now."""
        config, limits = self.config, self.config.rollout
        if policy != "model":
            yield self._samplers.get(policy) or other_sampler(config, policy)
            return
        constrained = config.eval_is_constrained or not evaluating
        with self._backend.current(None if evaluating else self._step) as engine:
            yield ModelSampler(
                engine,
                temperature,
                legal_actions_only=limits.legal_actions_only and constrained,
                min_new_tokens=limits.min_new_tokens,
                top_k=config.eval.top_k if evaluating else 0,
                top_p=config.eval.top_p if evaluating else 1.0,
                reply_format=limits.reply_format if constrained else None,
            )

    def _gathered(self, share: Coroutine[Any, Any, Played]) -> Played:
        """The groups of all ranks, in the order of their prompts."""
        with self._ranks.propagate_errors():
            own = run_to_end(share)
        return self._ranks.unshard(own)

    @property
    def _learned_reward(self) -> LearnedReward | None:
        return self.setup.learned_reward if self.setup else None

    def _reviewed(self, groups: Played, step: int | None) -> Played:
        with self._ranks.propagate_errors():
            return self._learned_reward.review(groups, step) if self._learned_reward else groups

    async def _play(
        self,
        sampler: TurnSampler,
        prompts: Sequence[PromptGroup],
        done: Callable[[], None] = lambda: None,
    ) -> Played:
        if self.setup is None:
            raise InputError("env.name is not set, so there is no environment to play.")
        parts = self.config.environments.values()
        with withheld_from_children([name for p in parts for name in p.env.pass_variables]):
            groups = await collect(self.setup, sampler, share := self._ranks.shard(prompts), done)
        # A server that dies takes all episodes under way with it. New ones wait for its return.
        if is_url(self.config.env.name) and all(e.reward is None for g in groups for e in g):
            groups = await collect(self.setup, sampler, share)
        if self._group_reward:
            groups = await asyncio.gather(*map(self._group_reward.added_to, groups))
        return groups

    def _after_steps(self, prompts: Iterable[PromptGroup], done: int) -> list[PromptGroup]:
        state = TrainerState(done, self.config.train.steps)
        return [replace(group, trainer_state=state) for group in prompts]
