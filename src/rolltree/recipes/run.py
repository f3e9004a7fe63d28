"""A training run, step by step."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from rolltree.episodes import Episode
from rolltree.errors import RolltreeError, RunError
from rolltree.models.loading import save_policy
from rolltree.models.policy import Policy
from rolltree.recipes.assembly import BASELINES, TaskSplit, local_engine, model_actor, window_size
from rolltree.recipes.config import Config
from rolltree.recipes.evaluation import measure
from rolltree.recipes.folder import RunFolder
from rolltree.recipes.offline import Examples
from rolltree.recipes.progress import Progress
from rolltree.rollout.actors import Actor
from rolltree.rollout.loop import Stage, collect
from rolltree.rollout.schedule import shuffled_index, training_jobs
from rolltree.rollout.scores import scored, tally
from rolltree.training.algorithms.dpo import Dpo
from rolltree.training.algorithms.grpo import Grpo
from rolltree.training.algorithms.protocol import Algorithm
from rolltree.training.algorithms.sft import Sft
from rolltree.training.checkpoints import Checkpoint, save_checkpoint
from rolltree.training.trainer import Trainer
from rolltree.training.watch import Watch

Groups = list[list[Episode]]

_ALGORITHMS: dict[str, Callable[..., Algorithm]] = {"grpo": Grpo, "sft": Sft, "dpo": Dpo}


@dataclass(frozen=True)
class Phase:
    algorithm: str
    steps: range
    learning_rate: float
    batch: Callable[[int], Awaitable[tuple[Groups, dict[str, Any]]]]


class Run:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        policy: Policy,
        stage: Stage | None,
        tasks: TaskSplit,
        examples: Examples | None,
        progress: Progress,
    ) -> None:
        self.config, self.folder, self.policy, self.stage = config, folder, policy, stage
        self.tasks, self.examples, self.progress = tasks, examples, progress
        self.engine = local_engine(config, policy)
        self._watch = Watch()

    async def train(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        started, done = time.perf_counter(), checkpoint.step if checkpoint else 0
        summary: dict[str, Any] = {"before": await self._evaluate("before")}
        for name in self.config.eval.baselines:
            summary[name] = await self._evaluate(name, BASELINES[name])
        phases = self.phases()
        for phase in phases:
            if done < phase.steps.stop:
                trainer = self.trainer(phase)
                if checkpoint and done in phase.steps:
                    checkpoint.restore(trainer)
                await self._train_phase(phase, trainer, done)
            if phase is not phases[-1]:
                summary["after_sft"] = await self._evaluate("after_sft")
        self._watch.finish()
        for stale in ("model", "evaluations/after"):
            self.folder.discard(stale)
        save_policy(self.policy, self.folder.path / "model")
        summary["after"] = await self._evaluate("after")
        summary |= {"steps": self.config.train.steps, "seconds": time.perf_counter() - started}
        self.folder.write_json("summary.json", summary)
        return summary

    def phases(self) -> list[Phase]:
        train = self.config.train
        warm = min(train.sft_steps, train.steps)
        sft_rate = (
            train.learning_rate if train.sft_learning_rate is None else train.sft_learning_rate
        )
        scripted = self._stored if self.examples and not train.data else self._scripted
        stored = self._stored if train.data else scripted
        batch = self._sampled if train.algorithm == "grpo" else stored
        phases = [
            Phase("sft", range(1, warm + 1), sft_rate, scripted),
            Phase(train.algorithm, range(warm + 1, train.steps + 1), train.learning_rate, batch),
        ]
        return [phase for phase in phases if phase.steps]

    def trainer(self, phase: Phase) -> Trainer:
        train = self.config.train
        return Trainer(self.policy, _ALGORITHMS[phase.algorithm](train), train)

    async def step(self, phase: Phase, trainer: Trainer, step: int) -> dict[str, Any]:
        rate = phase.learning_rate
        if self.config.train.schedule == "linear":
            rate *= (phase.steps.stop - step) / len(phase.steps)
        started = time.perf_counter()
        groups, figures = await phase.batch(step)
        self.engine.rest()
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
        self.folder.log(metrics)
        self.progress.step(metrics, [e for group in groups for e in group], self.policy.chat)
        self._watch.check(metrics)
        return metrics

    async def _train_phase(self, phase: Phase, trainer: Trainer, done: int) -> None:
        train = self.config.train
        steps = range(max(done + 1, phase.steps.start), phase.steps.stop)
        self.progress.begin(f"Training by {phase.algorithm.upper()}", len(steps))
        saved = done = steps.start - 1
        version = self.policy.version
        try:
            for step in steps:
                await self.step(phase, trainer, step)
                done, version = step, self.policy.version
                if (every := train.checkpoint_every) and (step % every == 0 or step == steps[-1]):
                    save_checkpoint(self.folder.checkpoints, trainer, step, train.keep_checkpoints)
                    saved = step
                self.progress.advance()
                await asyncio.sleep(0)
        except (asyncio.CancelledError, RolltreeError) as stop:
            # A signal arrives only at an await, but an error can come between two updates.
            if done > saved and version == self.policy.version:
                save_checkpoint(self.folder.checkpoints, trainer, done, train.keep_checkpoints)
            if isinstance(stop, RolltreeError):
                raise
            raise RunError(
                f"stopped after step {done}. Go on with: rolltree train "
                f"{self.folder.path / 'config.toml'} --out {self.folder.path} --resume"
            ) from None

    async def _sampled(self, step: int) -> tuple[Groups, dict[str, Any]]:
        rollout, train = self.config.rollout, self.config.train
        actor = model_actor(self.config, self.engine, rollout.temperature)
        count = rollout.groups_per_step
        before = train.sft_steps * train.batch_size + (step - 1 - train.sft_steps) * count
        return await self._play(actor, step, count, rollout.group_size, before)

    async def _scripted(self, step: int) -> tuple[Groups, dict[str, Any]]:
        count, floor = self.config.train.batch_size, self.config.train.min_reward
        groups, figures = await self._play(
            BASELINES["scripted"], step, count, 1, (step - 1) * count
        )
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
        groups = self.examples.groups(at, self.policy.chat, window, skip=skip)
        return groups, tally(groups) | {"skipped": count - len(groups)}

    async def _play(
        self, actor: Actor, step: int, count: int, size: int, before: int
    ) -> tuple[Groups, dict[str, Any]]:
        assert self.stage is not None
        jobs = training_jobs(self.tasks.training, self.config.seed, step, count, size, before)
        groups = await collect(self.stage, actor, jobs)
        self.folder.episodes.append([episode for group in groups for episode in group], step)
        return scored(groups), tally(groups)

    async def _evaluate(self, name: str, actor: Actor | None = None) -> dict[str, Any] | None:
        config, tasks = self.config, self.tasks.evaluation
        if not config.eval.episodes or self.stage is None:
            return None
        folder = RunFolder(self.folder.path / "evaluations" / name)
        if (folder.path / "summary.json").exists():
            return folder.read_json("summary.json")
        episodes = config.eval.episodes
        episodes = min(episodes, len(tasks) * config.eval.samples) if tasks else episodes
        actor = actor or model_actor(config, self.engine, config.eval.temperature)
        self.progress.begin(f"Evaluating: {name.replace('_sft', ' SFT')}", episodes)
        figures = await measure(config, self.stage, actor, tasks, episodes, folder, self.progress)
        self.engine.rest()
        return figures
