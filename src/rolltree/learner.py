"""`rolltree.Learner`: one step of training at a time. `rolltree.train` is a loop over it."""

import asyncio
import math
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rolltree._util.interrupts import BackgroundLoop
from rolltree._util.settings import changed
from rolltree.algorithms.adaptive_batch import adaptive_batch
from rolltree.algorithms.batch import Algorithm, Batch, Groups, Loss, TrainingSample
from rolltree.config import Config
from rolltree.datasets import Task, load_image, load_tasks
from rolltree.datasets.messages import read_messages, warn_once, with_images
from rolltree.envs import Observation
from rolltree.envs.tools import tool_schemas
from rolltree.episodes import Episode, EpisodeStore
from rolltree.errors import InputError
from rolltree.evaluator import Evaluator, Played
from rolltree.models.config import ModelConfig
from rolltree.progress import Progress
from rolltree.rollout.adaptive import AdaptiveState, further_tries, with_replay
from rolltree.rollout.adaptive_store import read_state
from rolltree.rollout.collect import collect
from rolltree.rollout.demonstrations import demonstrate
from rolltree.rollout.faults import unfinished_last
from rolltree.rollout.runner import RolloutSetup
from rolltree.rollout.samplers import TurnSampler
from rolltree.rollout.schedule import PromptGroup, derive_seed, training_seed
from rolltree.rollout.setup import PolicyName
from rolltree.rollout.tasks import TaskPlan, plan_training
from rolltree.rollout.trained_tasks import read_trained_tasks, write_trained_tasks
from rolltree.training.batching import last_sessions, weighted, with_format_loss
from rolltree.training.ranks import joined
from rolltree.training.rates import is_from_scratch, model_factor, scaled_rate

# Where sampling and training round differently, that gap must not be clipped as an update.
_IMPORTANCE_CAP = 2.0
_WHOLE_MODEL = ["config.json", "model*.safetensors"]

_warn = warn_once("messages")


class Learner(Evaluator):
    """A model with its optimizer, environment and tasks.

    Sampling always uses the newest weights. Under torchrun, every rank makes the same calls with
    the same arguments: the work is shared out, and each rank gets the whole result.
    """

    def __init__(
        self,
        config: Config,
        *,
        folder: str | Path | None = None,
        model: ModelConfig | None = None,
        plan: TaskPlan | None = None,
    ) -> None:
        """`folder` is where adapters are handed to vLLM servers. By default it is temporary.
        `model` and `plan` take the place of the config's model and tasks.
        """
        train, model = config.train, model or config.model
        with ExitStack() as stack:
            ranks = stack.enter_context(joined())
            with ranks.propagate_errors():
                plan = plan or plan_training(config, read_trained_tasks(model.name))
                algorithm = train.build_algorithm()
            if folder is None:
                folder = ranks.gather(stack.enter_context(tempfile.TemporaryDirectory()))[0]
            policies: list[PolicyName] = [
                "model",
                *config.eval.baselines * bool(config.eval.episodes),
            ]
            policies += [train.teacher] * train.follows_teacher
            super().__init__(config, model, plan, Path(folder), policies, training=True)
            stack.push(self._stack)
            from rolltree.training.teacher import Teacher
            from rolltree.training.trainer import Trainer

            if config.vllm.in_use or self._policy.compute_dtype.itemsize < 4:
                algorithm = train.build_algorithm(importance_cap=_IMPORTANCE_CAP)
            self.algorithm = algorithm
            """The config's, as `train` runs it."""
            with ranks.propagate_errors():
                name = algorithm.teacher()
                self._teacher = Teacher(name, model, self.window, ranks) if name else None
            self._trainer = Trainer(self._policy, train, self._backend.parallelism)
            self._rate_factor = model_factor(self._policy)
            if algorithm.needs_reference():
                self.reset()
            self._stack = stack.pop_all()
        own = plan.parts.get("")
        self.tasks, self.eval_tasks = (own.train, own.held_out) if own else (None, None)
        self.eval_size = int(min(config.eval.episodes, plan.held_out_rows * config.eval.samples))
        self._step = self._samplings = 0
        self._useful_share = 1.0
        """Of the last batch's groups, those whose rewards differed, and rehearsals."""
        self._adaptive = {0: AdaptiveState()}
        """By the step that it was reached in: the latest state, and the one before."""
        self._background: BackgroundLoop | None = None
        self._prefetched: dict[int, Future[Played]] = {}

    @property
    def version(self) -> int:
        """The number of updates that the weights have had."""
        return self._policy.version

    def sample(
        self,
        prompts: Iterable[Any],
        n: int = 1,
        *,
        tools: Sequence[Any] = (),
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        seed: int | None = None,
    ) -> list[list[Episode]]:
        """`n` replies to each prompt, which is text or a list of messages. No environment runs, so
        the episodes have no reward. The reply is `episode.messages[-1]`.
        """
        prompts = prompts if isinstance(prompts, str) else list(prompts)
        if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
            raise InputError("sample takes a list of prompts. For one, write sample([prompt]).")
        changes = {"temperature": temperature, "max_new_tokens": max_new_tokens, "group_size": n}
        limits = changed(self.config.rollout, max_turns=1, **changes)
        if limits.reply_limit() >= self.window:
            raise InputError(f"max_new_tokens leaves a prompt no room in {self.window} tokens.")
        self._samplings += 1
        seed = derive_seed(self.config.seed, self._step, self._samplings) if seed is None else seed
        tasks = [Task(_conversation(p), None, {}, f"prompt {i}") for i, p in enumerate(prompts)]
        prompts = [PromptGroup(f"sample-{seed}-{i}", seed, n, tasks, i) for i in range(len(tasks))]
        setup = RolloutSetup(
            factory=partial(_NoEnvironment, tools),
            chat=self.chat,
            rollout=limits,
            context=self.config.context,
            max_tokens=self.window,
            deterministic=self.config.deterministic,
        )
        with self._sampler("model", limits.temperature) as sampler:
            groups = self._gathered(collect(setup, sampler, self._ranks.shard(prompts)))
        return [[_as_reply(episode) for episode in group] for group in groups]

    def tasks_at(
        self, step: int, policy: PolicyName = "model", groups: Sequence[int] | None = None
    ) -> list[PromptGroup]:
        """The groups that `train` plays at `step`, for `rollout`."""
        config, train = self.config, self.config.train
        count, size, before = train.batch_size, 1, (step - 1) * train.batch_size
        if policy == "model":
            count, size = config.rollout.groups_per_step, config.rollout.group_size
            before = train.sft_steps * train.batch_size + (step - 1 - train.sft_steps) * count
        draw = partial(self.plan.training_groups, config.seed, step)
        prompts = draw(count, size, before)
        if groups is not None:
            if config.rollout.adaptive:
                prompts += draw(count, size, before, spare=True)
            # Draw extra groups from a separate offset, so later steps keep their tasks.
            last, far = max(groups, default=0), derive_seed(config.seed, step)
            extra = draw(last + 1, size, far)
            prompts = [prompts[n] if n < len(prompts) else extra[n] for n in groups]
        return self._after_steps(prompts, step - 1)

    def rollout(
        self,
        tasks: Any = None,
        *,
        step: int | None = None,
        policy: PolicyName = "model",
        groups: Sequence[int] | None = None,
    ) -> list[list[Episode]]:
        """Play a group of episodes on each of `tasks`: rows, a data set or a file. Without them,
        play the tasks that `train` plays at `step`, which by default follows the last.

        An episode that is left out has the reward None. A policy other than the model plays each
        task once. `groups` are the numbers of the step's groups to play. Past its own, there are
        spare tasks.
        """
        config, by_model = self.config, policy == "model"
        if not all(isinstance(number, int) and number >= 0 for number in groups or ()):
            raise InputError(f"groups are numbered from 0, not {groups!r:.60}.")
        first = config.train.sft_steps + 1 if by_model else 1
        step = max(self._step + 1, first) if step is None else step
        kinds = {*map(type, tasks)} if isinstance(tasks, list) else None
        if tasks is None or kinds == {PromptGroup}:
            prompts = tasks or self.tasks_at(step, policy, groups)
        elif config.mixture or groups is not None:
            raise InputError("rollout takes no tasks together with `groups`, or with a mixture.")
        else:
            given = tasks if kinds == {Task} else load_tasks(tasks, columns=config.env.columns)
            size = config.rollout.group_size if by_model else 1
            seeds = (training_seed(config.seed, (step << 32) + i) for i in range(len(given)))
            prompts = [
                PromptGroup(f"{step}-{i}", seed, size, given, i) for i, seed in enumerate(seeds)
            ]
            prompts = self._after_steps(prompts, step - 1)
        self._step = step
        with self._sampler(policy, config.rollout.temperature) as sampler:
            is_ahead = by_model and config.vllm.ahead and prompts == self.tasks_at(step)
            played = self._gathered(
                self._ahead(sampler, step) if is_ahead else self._play(sampler, prompts)
            )
        return list(map(unfinished_last, self._reviewed(played, step if by_model else None)))

    def adaptive_rollout(self, *, step: int | None = None) -> list[list[Episode]]:
        """The groups that `train` trains on with `rollout.adaptive`: those of the step's new tasks,
        those of the open ones, and rehearsals. `episode.source` tells them apart.
        """
        config = self.config
        step = max(self._step, config.train.sft_steps) + 1 if step is None else step
        # Steps that are played ahead cannot wait for this one's rewards.
        if config.vllm.ahead:
            return self.rollout(step=step)
        state, count = self._adaptive_after(step - 1), config.rollout.groups_per_step
        # A group's reward holds only among the episodes that it compared, and a learned one only
        # until it is fitted again.
        revisit = not (self._group_reward or self._learned_reward)
        drawn = self.tasks_at(step, groups=range(2 * count))
        prompts = state.prompts(drawn, self.plan, step, revisit=revisit)
        played = self.rollout(prompts, step=step)
        if revisit and (further := further_tries(prompts, played, step)):
            prompts, played = prompts + further, played + self.rollout(further, step=step)
        groups = [unfinished_last(with_replay(*pair)) for pair in zip(prompts, played, strict=True)]
        groups += state.rehearsals(prompts, groups, step, count * revisit)
        self._adaptive = {step - 1: state, step: state.after(prompts, groups, step)}
        return groups

    @property
    def kept_successes(self) -> int:
        """The rare successes that the model has yet to learn."""
        tasks = self._adaptive_after(self._step).open.values()
        return sum(bool(task.kept.success) for task in tasks)

    def default_rate(self, step: int, algorithm: Algorithm | None = None, steps: int = 0) -> float:
        """The rate at an algorithm's `step`, from 1, where `train.learning_rate` is not set.
        `steps` is how many it takes in all, if that is known.
        """
        algorithm = algorithm or self.algorithm
        first_rate = algorithm.lora_rate * self._rate_factor
        # From random weights, a model fits its examples closely only as the rate nears 0.
        if steps and algorithm.source == "examples" and is_from_scratch(self._policy):
            return first_rate * (1 - (step - 1) / steps)
        return scaled_rate(first_rate, step, self._useful_share)

    def evaluate(
        self,
        out: str | Path | None = None,
        *,
        policy: PolicyName = "model",
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """The metrics of `eval.episodes` held-out episodes, which are stored under `out`."""
        if not self.eval_size:
            raise InputError("eval.episodes is 0, so there is nothing to evaluate.")
        store = None if out is None else EpisodeStore(self._new(out, False) / "episodes")
        done = (progress or Progress()).advance
        return self.score(policy, self.eval_size, store, done, self._step)

    def demonstrate(self, messages: Sequence[Any], *, tools: Sequence[Any] = ()) -> Episode:
        """A conversation as an episode whose trained tokens are its assistant turns."""
        name = f"demonstration-{derive_seed(messages)}"
        return demonstrate(self.chat, name, [], _conversation(messages), tool_schemas(tools))

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.chat.codec.decode(list(token_ids))

    def logprobs(self, episodes: Iterable[Episode], *, reference: bool = False) -> list[np.ndarray]:
        """The log-probabilities of each episode's trained tokens, at their sampling temperature,
        under the current weights or the reference.
        """
        if isinstance(episodes, Episode):
            raise InputError(
                "logprobs takes a list of episodes. For one, write logprobs([episode])."
            )
        self._check_tokenizer(episodes := list(episodes))
        return self._trainer.logprobs(episodes, reference=reference)

    def teacher_logprobs(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """The same under `train.teacher_model`."""
        if self._teacher is None:
            raise InputError("train.teacher_model is not set, so there is no teacher.")
        self._check_tokenizer(episodes := list(episodes))
        return self._teacher.logprobs(episodes, self.config.train.micro_batch_tokens)

    def make_batch(
        self, groups: Groups, algorithm: Algorithm | None = None
    ) -> tuple[Batch, dict[str, Any]]:
        """The algorithm's batch, with the weights and log-probabilities that its loss needs, and
        its metrics. By default the algorithm is the config's.
        """
        algorithm, config, train = algorithm or self.algorithm, self.config, self.config.train
        if algorithm.source == "rollouts":
            scored = ([e for e in group if e.reward is not None] for group in groups)
            groups = [group for group in scored if group]
        if adaptive := config.rollout.adaptive and algorithm.adapts():
            batch, metrics, useful = adaptive_batch(algorithm, groups)
            wanted = min(len(groups), config.rollout.groups_per_step)
            self._useful_share = min(max(useful, 1) / max(wanted, 1), 1)
        else:
            (batch, metrics), self._useful_share = algorithm.make_batch(groups), 1.0
        if train.last_session_only:
            batch = last_sessions(batch)
        if algorithm.teacher():
            logprobs = self.teacher_logprobs([sample.episode for sample in batch])
            batch, more = algorithm.with_teacher(batch, logprobs)
            metrics |= more
        batch = weighted(batch, train.loss_mean, config.rollout.reply_limit())
        if config.format_weight or any(sample.episode.follows_schema for sample in batch):
            batch = with_format_loss(batch, train.format_weight, by_success=adaptive)
        if algorithm.needs_reference():
            batch = self._with_logprobs(batch, "reference_logprobs", algorithm.source == "pairs")
        replays = any(sample.episode.parent for sample in batch)
        if (algorithm.needs_old_logprobs() or replays) and train.updates_per_batch > 1:
            batch = self._with_logprobs(batch, "old_logprobs")
        return batch, metrics

    def forward_backward(self, batch: Iterable[TrainingSample], loss: Loss) -> dict[str, Any]:
        """Add the gradient of `loss` on `batch` to that of earlier calls, and return metrics."""
        batch = list(batch)
        if not callable(loss):
            raise InputError(f"a loss is a function, as rolltree.algorithms has, not {loss!r:.60}.")
        if not all(isinstance(sample, TrainingSample) for sample in batch):
            raise InputError("a batch is a list of rolltree.algorithms.TrainingSample(episode).")
        self._check_tokenizer([sample.episode for sample in batch])
        return self._trainer.forward_backward(batch, loss)

    def optim_step(self, learning_rate: float | None = None) -> dict[str, Any]:
        """Clip the gradient, take a step of AdamW, and clear the gradient. Returns `grad_norm`."""
        rate = self.config.train.learning_rate if learning_rate is None else learning_rate
        rate = self.default_rate(self.version + 1) if rate is None else rate
        if not 0 <= rate < math.inf:
            raise InputError(f"a learning rate is a finite number of at least 0, not {rate}.")
        return {"grad_norm": self._trainer.optim_step(rate)}

    def reset(self, *, keep_reference: bool = True) -> None:
        """Start a new phase of training: a new optimizer, and these weights as the reference."""
        self._trainer.reset(keep_reference=keep_reference)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model, or its adapter, as transformers and peft load it."""
        from rolltree.training.checkpoints import save_model

        # Above all, an adapter must not take the place of the base model that it needs.
        marks = ["adapter_config.json"] if self._policy.has_adapter else _WHOLE_MODEL
        same_kind = self._ranks.on_rank_zero(lambda: all(any(Path(folder).glob(m)) for m in marks))
        advice = " overwrite replaces only a model of the same kind." if overwrite else ""
        save_model(self._trainer, path := self._new(folder, overwrite and same_kind, advice))
        self._ranks.on_rank_zero(partial(write_trained_tasks, path, self.plan.trained))

    def save_state(self, folder: str | Path, *, step: int | None = None) -> None:
        """Write a checkpoint. `step` is by default that of the last rollout."""
        from rolltree.training.checkpoints import save_checkpoint

        step = step or self._step
        path, state = self._new(folder, False), self._adaptive_after(step)
        save_checkpoint(self._trainer, path, step, state, self._learned_reward)

    def load_state(self, folder: str | Path) -> int:
        """Go on from a checkpoint of this model. Returns its step."""
        from rolltree.training.checkpoints import load_checkpoint

        with self._ranks.propagate_errors():
            state = read_state(Path(folder))
            if self._learned_reward:
                self._learned_reward.load(Path(folder))
            self._step, self._samplings = load_checkpoint(self._trainer, Path(folder)), 0
        self._adaptive = {self._step: state}
        return self._step

    def _adaptive_after(self, step: int) -> AdaptiveState:
        known = self._adaptive
        return known[max((done for done in known if done <= step), default=min(known))]

    def _with_logprobs(self, batch: Batch, name: str, recurs: bool = False) -> Batch:
        episodes = [sample.episode for sample in batch if np.any(sample.weight)]
        compute = partial(self.logprobs, reference=name == "reference_logprobs")
        cache = self._trainer.reference_cache
        found: Any = iter(cache.logprobs(episodes, compute) if recurs else compute(episodes))
        return [replace(s, **{name: next(found)}) if np.any(s.weight) else s for s in batch]

    async def _ahead(self, sampler: TurnSampler, step: int) -> Played:
        """Start the coming steps on today's weights, and wait for this one."""
        if self._background is None:
            self._background = BackgroundLoop()
            self._stack.callback(self._background.close)
        last = max(step, min(step + self.config.vllm.ahead, self.config.train.steps))
        for later in sorted({*range(step, last + 1)} - self._prefetched.keys()):
            playing = self._play(sampler, self.tasks_at(later))
            self._prefetched[later] = asyncio.run_coroutine_threadsafe(
                playing, self._background.loop
            )
        return await asyncio.wrap_future(self._prefetched.pop(step))

    def _new(self, folder: str | Path, overwrite: bool, advice: str = "") -> Path:
        path = Path(folder)
        taken = self._ranks.on_rank_zero(lambda: path.is_file() or any(path.glob("*")))
        if taken and not overwrite:
            raise InputError(f"{path} already exists. Name a new folder.{advice}")
        return path

    def _check_tokenizer(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if not isinstance(episode, Episode):
                raise InputError(f"expected an Episode, not {episode!r:.60}.")
            if episode.tokenizer not in ("", self.chat.codec.fingerprint):
                raise InputError(f"{episode.episode_id} was recorded with another tokenizer.")


@dataclass
class _NoEnvironment:
    tools: Sequence[Any]

    async def reset(self, seed: int, task: Task | None) -> Observation:
        return Observation()

    async def step(self, action: Any) -> Observation:
        return Observation(terminated=True)


def _as_reply(episode: Episode) -> Episode:
    said = episode.sessions[-1].messages if episode.sessions else episode.messages
    return replace(episode, reward=None, success=None, step_rewards=(), messages=said)


def _conversation(prompt: Any) -> list[dict[str, Any]]:
    return with_images(read_messages(prompt, "user", _warn), [], load_image, markers=False)
