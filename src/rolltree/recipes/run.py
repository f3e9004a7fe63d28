"""A training run, step by step. Under torchrun, every rank goes through all of this."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rolltree.engines.local import LocalEngine
from rolltree.errors import RolltreeError, RunError
from rolltree.files import discard
from rolltree.models.policy import Policy
from rolltree.models.saving import save_policy
from rolltree.recipes.ahead import Ahead
from rolltree.recipes.assembly import TaskSplit, model_actor, window_size
from rolltree.recipes.config import Config
from rolltree.recipes.evaluation import measure
from rolltree.recipes.folder import RunFolder
from rolltree.recipes.offline import Examples
from rolltree.recipes.playing import Groups, play_share, pooled
from rolltree.recipes.progress import Progress
from rolltree.recipes.samplers import LocalSampler, VllmSampler
from rolltree.recipes.tracking import Report
from rolltree.rollout.actors import Actor
from rolltree.rollout.loop import Stage
from rolltree.rollout.schedule import shuffled_index, training_jobs
from rolltree.rollout.scores import scored, tally
from rolltree.training.algorithms.dpo import Dpo
from rolltree.training.algorithms.grpo import Grpo
from rolltree.training.algorithms.protocol import Algorithm
from rolltree.training.algorithms.sft import Sft
from rolltree.training.checkpoints import Checkpoint, save_checkpoint
from rolltree.training.layout import Layout
from rolltree.training.trainer import Trainer
from rolltree.training.watch import Watch

log = logging.getLogger(__name__)

_ALGORITHMS: dict[str, Callable[..., Algorithm]] = {"grpo": Grpo, "sft": Sft, "dpo": Dpo}
_VLLM_IMPORTANCE_CAP = 2.0


@dataclass(frozen=True)
class Phase:
    algorithm: str
    steps: range
    learning_rate: float
    batch: Callable[[int], Awaitable[tuple[Groups, dict[str, Any]]]]


@dataclass
class Run:
    config: Config
    folder: RunFolder
    policy: Policy
    layout: Layout
    sampler: LocalSampler | VllmSampler
    ahead: Ahead | None
    stage: Stage | None
    actors: dict[str, Actor]
    """The teacher and the baselines, by name."""
    tasks: TaskSplit
    examples: Examples | None
    progress: Progress
    report: Report

    def __post_init__(self) -> None:
        self.ranks = self.layout.ranks
        self._watch = Watch(self.folder.logged() if self.ranks.leads else ())
        self._done = 0
        self._unsaved: tuple[Trainer, int] | None = None
        """The trainer and the weights' version after the last step, if that has no checkpoint."""

    @property
    def engine(self) -> LocalEngine:
        assert isinstance(self.sampler, LocalSampler)
        return self.sampler.engine

    async def train(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        self._done = checkpoint.step if checkpoint else 0
        try:
            return await self._train(checkpoint)
        except asyncio.CancelledError:
            self._save()
            raise RunError(
                f"stopped after step {self._done}. Go on with: rolltree train "
                f"{self.folder.path / 'config.toml'} --out {self.folder.path} --resume"
            ) from None
        except RolltreeError:
            try:
                self._save()
            except RunError as error:
                log.warning(f"Step {self._done} has no checkpoint: {error}")
            raise

    def phases(self) -> list[Phase]:
        train = self.config.train
        warm = min(train.sft_steps, train.steps)
        sft_rate = (
            train.learning_rate if train.sft_learning_rate is None else train.sft_learning_rate
        )
        taught = self._stored if self.examples and not train.data else self._taught
        stored = self._stored if train.data else taught
        batch = self._sampled if train.algorithm == "grpo" else stored
        phases = [
            Phase("sft", range(1, warm + 1), sft_rate, taught),
            Phase(train.algorithm, range(warm + 1, train.steps + 1), train.learning_rate, batch),
        ]
        return [phase for phase in phases if phase.steps]

    def trainer(self, phase: Phase) -> Trainer:
        train = self.config.train
        if self.config.vllm.urls and train.importance_cap is None:
            train = train.model_copy(update={"importance_cap": _VLLM_IMPORTANCE_CAP})
        return Trainer(self.policy, _ALGORITHMS[phase.algorithm](train), train, self.layout)

    async def step(self, phase: Phase, trainer: Trainer, step: int) -> dict[str, Any]:
        rate = phase.learning_rate
        if self.config.train.schedule == "linear":
            rate *= (phase.steps.stop - step) / len(phase.steps)
        started = time.perf_counter()
        groups, figures = await phase.batch(step)
        collected = time.perf_counter()
        learned = trainer.update(groups, rate) if groups else {"loss": None}
        ended = time.perf_counter()
        metrics = {
            "step": step,
            "algorithm": phase.algorithm,
            "step_seconds": ended - started,
            "rollout_seconds": collected - started,
            "update_seconds": ended - collected,
            "learning_rate": rate,
            **figures,
            **learned,
        }
        self.ranks.lead(partial(self._record, metrics, groups))
        return metrics

    async def _train(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        started = time.perf_counter()
        summary: dict[str, Any] = {"before": await self._evaluate("before", 0)}
        for name in self.config.eval.baselines:
            summary[name] = await self._evaluate(name, 0)
        phases = self.phases()
        for phase in phases:
            if self._done < phase.steps.stop:
                trainer = self.trainer(phase)
                if checkpoint and checkpoint.step in phase.steps:
                    with self.ranks.together():
                        checkpoint.restore(trainer)
                await self._train_phase(phase, trainer)
            if phase is not phases[-1]:
                summary["after_sft"] = await self._evaluate("after_sft", phase.steps[-1])
        self.ranks.lead(self._watch.finish)
        self._save_model()
        summary["after"] = await self._evaluate("after", self._done)
        summary |= {"steps": self.config.train.steps, "seconds": time.perf_counter() - started}
        self.ranks.lead(partial(self.folder.write_json, "summary.json", summary))
        return summary

    async def _train_phase(self, phase: Phase, trainer: Trainer) -> None:
        steps = range(max(self._done + 1, phase.steps.start), phase.steps.stop)
        self.progress.begin(f"Training by {phase.algorithm.upper()}", len(steps))
        for step in steps:
            await self.step(phase, trainer, step)
            self._done, self._unsaved = step, (trainer, self.policy.version)
            every = self.config.train.checkpoint_every
            if every and (step % every == 0 or step == steps[-1]):
                self._save()
            self.progress.advance()
            with self.ranks.together():
                await asyncio.sleep(0)

    def _save(self) -> None:
        unsaved, self._unsaved = self._unsaved, None
        # A signal arrives only at an await, but an error can come between two updates.
        if unsaved and unsaved[1] == self.policy.version and self.ranks.in_step:
            keep = self.config.train.keep_checkpoints
            save_checkpoint(self.folder.checkpoints, unsaved[0], self._done, keep)

    def _save_model(self) -> None:
        policy, path, weights = self.policy, self.folder.path, None
        if self.layout.sharded:
            whole_model = policy.network is policy.model
            weights = self.layout.gathered(
                policy.network.state_dict() if whole_model else policy.trainable()
            )

        def write() -> None:
            for stale in ("summary.json", "evaluations/after", "model"):
                discard(path / stale)
            save_policy(policy, path / "model", weights)

        self.ranks.lead(write)

    def _record(self, metrics: dict[str, Any], groups: Groups) -> None:
        self.folder.log(metrics)
        self.report(metrics["step"], metrics)
        episodes = [episode for group in groups for episode in group]
        self.progress.step(metrics, episodes, self.policy.chat.codec.decode)
        self._watch.check(metrics)

    async def _sampled(self, step: int) -> tuple[Groups, dict[str, Any]]:
        rollout, train = self.config.rollout, self.config.train
        count, size = rollout.groups_per_step, rollout.group_size
        with self.sampler.current() as engine:
            actor = model_actor(self.config, engine, rollout.temperature)

            def play(step: int) -> Any:
                before = train.sft_steps * train.batch_size + (step - 1 - train.sft_steps) * count
                return self._play(actor, step, count, size, before)

            if self.ahead is None:
                return await self._keep(step, play(step))
            for later in range(step, min(step + self.config.vllm.ahead, train.steps) + 1):
                if later not in self.ahead:
                    self.ahead.start(later, play(later))
            groups, figures = await self._keep(step, self.ahead.take(step))
        spans = (span for group in groups for e in group for s in e.sessions for span in s.spans)
        ages = (self.policy.version - span.sampling.version for span in spans if span.sampling)
        return groups, figures | {"staleness": max(ages, default=0)}

    async def _taught(self, step: int) -> tuple[Groups, dict[str, Any]]:
        train = self.config.train
        count, floor, teacher = train.batch_size, train.min_reward, self.actors[train.teacher]
        playing = self._play(teacher, step, count, 1, (step - 1) * count)
        groups, figures = await self._keep(step, playing)
        if floor is not None:
            groups = [g for g in groups if g[0].reward is not None and g[0].reward >= floor]
        return groups, figures

    async def _stored(self, step: int) -> tuple[Groups, dict[str, Any]]:
        assert self.examples is not None
        count = self.config.train.batch_size
        first = (step - 1 - (self.config.train.sft_steps if self.config.train.data else 0)) * count
        at = [shuffled_index(first + i, self.examples.size, self.config.seed) for i in range(count)]
        window = window_size(self.config, self.policy.max_tokens)
        skip = self.config.rollout.long_prompts == "skip"
        with self.ranks.together():
            groups = self.examples.groups(at, self.policy.chat, window, skip=skip)
        return groups, tally(groups) | {"skipped": count - len(groups)}

    async def _play(self, actor: Actor, step: int, count: int, size: int, before: int) -> Groups:
        assert self.stage is not None
        jobs = training_jobs(self.tasks.training, self.config.seed, step, count, size, before)
        return await play_share(self.ranks, self.stage, actor, jobs)

    async def _keep(self, step: int, share: Awaitable[Groups]) -> tuple[Groups, dict[str, Any]]:
        groups = await pooled(self.ranks, share)
        episodes = [episode for group in groups for episode in group]
        self.ranks.lead(partial(self.folder.episodes.append, episodes, step))
        return scored(groups), tally(groups)

    async def _evaluate(self, name: str, step: int) -> dict[str, Any] | None:
        config, tasks = self.config, self.tasks.evaluation
        if not config.eval.episodes or self.stage is None:
            return None
        folder = RunFolder(self.folder.path / "evaluations" / name)
        if figures := self.ranks.lead(folder.summary):
            return figures
        episodes = config.eval.episodes
        episodes = min(episodes, len(tasks) * config.eval.samples) if tasks else episodes
        self.progress.begin(f"Evaluating: {name.replace('_sft', ' SFT')}", episodes)
        rest = (tasks, episodes, folder, self.progress, self.ranks)
        if name in self.actors:
            figures = await measure(config, self.stage, self.actors[name], *rest)
        else:
            with self.sampler.current() as engine:
                actor = model_actor(config, engine, config.eval.temperature)
                figures = await measure(config, self.stage, actor, *rest)
        self.ranks.lead(
            partial(self.report, step, {name if name in self.actors else "eval": figures})
        )
        return figures
