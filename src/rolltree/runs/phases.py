"""A run's phases: an optional warm-up by SFT, and then its algorithm. Each has its source."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, Protocol

from rolltree.algorithms import SFT, Algorithm
from rolltree.algorithms.batch import Groups
from rolltree.episodes import EpisodeStore
from rolltree.episodes.record import LIMITS
from rolltree.evaluator import Played
from rolltree.learner import Learner
from rolltree.rollout.schedule import PromptGroup, shuffled_index
from rolltree.rollout.scores import ignores_seed, revisit_metrics, rollout_metrics, scored
from rolltree.rollout.setup import PolicyName
from rolltree.runs.examples import Examples, is_example
from rolltree.training.ranks import Ranks


class Source(Protocol):
    def tasks(self, step: int) -> list[Any]: ...

    def groups(self, tasks: list[Any], step: int) -> tuple[Groups, dict[str, Any]]:
        """The groups to train on, and the metrics of all that it took to get them."""


@dataclass(frozen=True)
class Phase:
    algorithm: Algorithm
    steps: range
    source: Source
    rate: Callable[[int], float]
    """At the phase's own step, before the schedule."""
    schedule: str
    warmup_steps: int

    def learning_rate(self, step: int) -> float:
        """Never 0, which would waste a step's episodes."""
        rate = self.rate((done := step - self.steps.start) + 1)
        if done < self.warmup_steps:
            return rate * (done + 1) / (self.warmup_steps + 1)
        left = (self.steps.stop - step) / (len(self.steps) - self.warmup_steps)
        factors = {"constant": 1, "linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}
        return rate * factors[self.schedule]


@dataclass(frozen=True)
class Rollouts:
    """Episodes that the model or a teacher plays. All are stored."""

    learner: Learner
    policy: PolicyName
    store: EpisodeStore
    ranks: Ranks

    def tasks(self, step: int) -> list[PromptGroup]:
        return self.learner.tasks_at(step, self.policy)

    def groups(self, tasks: list[PromptGroup], step: int) -> tuple[Groups, dict[str, Any]]:
        learner, config, by_model = self.learner, self.learner.config, self.policy == "model"
        if adaptive := by_model and config.rollout.adaptive and learner.algorithm.adapts():
            played = learner.adaptive_rollout(step=step)
        else:
            played = learner.rollout(tasks, step=step, policy=self.policy)
        again = [group for group in played if group[0].source != "fresh"]
        kept = played = played[: len(played) - len(again)]
        own = len(played)
        if replaces := by_model and config.rollout.max_extra_groups:
            played, kept = self._with_extra_groups(played, step)
        episodes = [episode for group in played for episode in group]
        self.ranks.on_rank_zero(partial(self.store.append, [*episodes, *chain(*again)], step))
        metrics = rollout_metrics(played, by_task=adaptive)
        if adaptive:
            metrics["adaptive"] = revisit_metrics(again) | {"kept": learner.kept_successes}
        if by_model:
            metrics["cut_share"] = fmean(episode.finish_reason in LIMITS for episode in episodes)
        if replaces:
            metrics["extra_groups"] = len(played) - own
        if unseeded := sum(map(ignores_seed, scored(played))):
            metrics["unseeded_groups"] = unseeded
        if by_model and config.vllm.ahead:
            spans = (span for e in episodes for s in e.sessions for span in s.spans)
            ages = (learner.version - span.sampling.version for span in spans if span.sampling)
            metrics["staleness"] = max(ages, default=0)
        if by_model:
            return scored(kept + again), metrics
        return [
            g for g in scored(kept) if is_example(g[0].reward, g[0].error, config.train.min_reward)
        ], metrics

    def _with_extra_groups(self, groups: Played, step: int) -> tuple[Played, Played]:
        """DAPO's dynamic sampling. Returns all groups that were played, and those to train on."""
        learner, wanted = self.learner, len(groups)
        limit = wanted + learner.config.rollout.max_extra_groups
        played: Played = []
        useful: Played = []
        flat: Played = []
        while groups:
            played += groups
            for group in scored(groups):
                (useful if learner.algorithm.has_signal(group) else flat).append(group)
            more = range(len(played), min(len(played) + wanted - len(useful), limit))
            groups = learner.rollout(step=step, groups=more) if more else []
        # Flat groups fill what is left, so that a token's weight is as it would be without this.
        return played, [*useful, *flat][:wanted]


@dataclass(frozen=True)
class StoredExamples:
    """Examples from a file or from another run, in a new order for each pass."""

    learner: Learner
    examples: Examples
    first_step: int
    ranks: Ranks

    def tasks(self, step: int) -> list[int]:
        config, size = self.learner.config, self.learner.config.train.batch_size
        start = (step - self.first_step) * size
        return [shuffled_index(start + i, self.examples.size, config.seed) for i in range(size)]

    def read(self, tasks: list[int]) -> Groups:
        learner, skip = self.learner, self.learner.config.rollout.long_prompts == "skip"
        return self.examples.groups(tasks, learner.chat, learner.window, skip=skip)

    def groups(self, tasks: list[int], step: int) -> tuple[Groups, dict[str, Any]]:
        with self.ranks.propagate_errors():
            groups = self.read(tasks)
        return groups, rollout_metrics(groups) | {"skipped": len(tasks) - len(groups)}


def build_phases(
    learner: Learner, examples: Examples | None, store: EpisodeStore, ranks: Ranks
) -> list[Phase]:
    train = learner.config.train
    warm = min(train.sft_steps, train.steps)
    taught: Source = Rollouts(learner, train.teacher, store, ranks)
    if examples and (train.on_policy or not train.data):
        taught = StoredExamples(learner, examples, 1, ranks)
    main = taught
    if train.on_policy:
        main = Rollouts(learner, "model", store, ranks)
    elif examples and train.data:
        main = StoredExamples(learner, examples, warm + 1, ranks)

    def phase(algorithm: Algorithm, steps: range, source: Source, *rates: float | None) -> Phase:
        given = [rate for rate in rates if rate is not None]

        def rate(step: int) -> float:
            return given[0] if given else learner.default_rate(step, algorithm, len(steps))

        return Phase(algorithm, steps, source, rate, train.schedule, train.lr_warmup_steps)

    phases = [
        phase(SFT(), range(1, warm + 1), taught, train.sft_learning_rate, train.learning_rate),
        phase(learner.algorithm, range(warm + 1, train.steps + 1), main, train.learning_rate),
    ]
    return [phase for phase in phases if phase.steps]
