"""Which tasks a run trains on, which it holds out, and the groups to play of each."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, islice

import numpy as np

from rolltree.config import Config
from rolltree.datasets import Tasks, load_tasks
from rolltree.datasets.identity import TaskIds, as_ids, seed_id
from rolltree.datasets.sources import task_files
from rolltree.datasets.splits import choose_held_out, seeded
from rolltree.envs.config import EnvConfig
from rolltree.errors import InputError
from rolltree.rollout.schedule import (
    PromptGroup,
    first_held_out_seed,
    interleaved,
    shuffled_index,
    training_seed,
)

log = logging.getLogger(__name__)

NO_TASKS = as_ids(())


@dataclass(frozen=True)
class Part:
    """One environment's tasks. Without a file, it makes them from seeds."""

    train: Tasks | None = None
    held_out: Tasks | None = None
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class TaskPlan:
    parts: Mapping[str, Part]
    """By their names in the mixture. Without one, there is one part with no name."""
    learned: TaskIds = field(default_factory=lambda: NO_TASKS)
    """What the model is trained on besides: in earlier runs, or as examples."""
    in_file_order: bool = False
    """Evaluate on a file's first rows, and not on a sample."""

    @property
    def trained(self) -> TaskIds:
        return np.union1d(self.learned, _ids(part.train for part in self.parts.values()))

    @property
    def held_out(self) -> TaskIds:
        return _ids(part.held_out for part in self.parts.values())

    @property
    def is_held_out(self) -> bool:
        return not np.isin(self.held_out, self.trained).any()

    @property
    def held_out_rows(self) -> float:
        """Infinite where tasks are made from seeds."""
        return sum(len(p.held_out) if p.held_out else math.inf for p in self.parts.values())

    @property
    def fingerprints(self) -> dict[str, str]:
        sides = [(part.train, part.held_out) for part in self.parts.values()]
        return {
            key: " ".join(tasks.fingerprint if tasks else "-" for tasks in side)
            for key, side in zip(("env.data", "env.eval_data"), zip(*sides), strict=True)  # noqa: B905
        }

    def training_groups(
        self, seed: int, step: int, groups: int, size: int, before: int, spare: bool = False
    ) -> list[PromptGroup]:
        """The groups of a step, given the number that came `before` it. Its `spare` groups go
        through each pass from its end, so that no task comes twice until the two meet.
        """
        order = interleaved({name: part.weight for name, part in self.parts.items()}, before)
        return [
            PromptGroup(
                group_id=f"{step}-{groups * spare + number}",
                seed=training_seed(seed, ~(before + number) if spare else before + number),
                size=size,
                tasks=(tasks := self.parts[name].train),
                index=shuffled_index(position, len(tasks), seed, spare) if tasks else 0,
                environment=name,
            )
            for number, (name, position) in enumerate(islice(order, groups))
        ]

    def evaluation_groups(self, seed: int, episodes: int, samples: int) -> list[PromptGroup]:
        """Exactly that many episodes. Parts get equal shares, whatever their weights, and a file's
        tasks get more samples only once all parts have run out.
        """
        shares = dict.fromkeys(self.parts, 0)
        room = {n: len(p.held_out or ()) * samples or math.inf for n, p in self.parts.items()}
        for _ in range(episodes):
            shares[min(shares, key=lambda n: (shares[n] >= room[n], shares[n] // samples))] += 1
        prompts, first = [], first_held_out_seed(seed)
        for name, share in shares.items():
            tasks = self.parts[name].held_out
            chosen = self._chosen(tasks, -(-share // samples), seed)
            for number, index in enumerate(chosen):
                size = min(samples, share - number * samples)
                if len(chosen) * samples < share:
                    size = share // len(chosen) + (number < share % len(chosen))
                group_id = f"{name}-eval-{index}".removeprefix("-")
                prompts.append(
                    PromptGroup(group_id, first + index, size, tasks, index, environment=name)
                )
        return prompts

    def _chosen(self, tasks: Tasks | None, wanted: int, seed: int) -> list[int]:
        if tasks is None:
            first, learned = first_held_out_seed(seed), set(self.learned.tolist())
            return list(islice((i for i in count() if seed_id(first + i) not in learned), wanted))
        if wanted >= len(tasks) or self.in_file_order:
            return list(range(min(wanted, len(tasks))))
        # Files are often sorted, so this is a sample. Repeats of a task come last.
        order = seeded(seed).permutation(len(tasks))
        is_repeat = np.ones(len(tasks), bool)
        is_repeat[np.unique(tasks.ids[order], return_index=True)[1]] = False
        return sorted(order[np.argsort(is_repeat, kind="stable")][:wanted].tolist())


def plan_training(config: Config, learned: TaskIds = NO_TASKS) -> TaskPlan:
    """`learned` is what the model has been trained on so far."""
    parts = {}
    for name, (data, other, env, weight) in _files(config).items():
        if data and not other and config.eval.episodes:
            with naming_part(name):
                wanted = _held_out_count(config, env, len(data.distinct))
            other = data.without(learned) or data
            if wanted < len(other.distinct):
                other = other.split(wanted, config.eval_seed)[1]
            data = data.without(other.ids)
        parts[name] = Part(data, other and _untrained(other, learned), weight)
    if not config.eval.episodes:
        return TaskPlan(parts, learned)
    held_out = TaskPlan(parts).held_out
    for name, part in parts.items():
        # Where no task would be left, the evaluation is of training tasks, and says so.
        if part.train and 0 < len(rest := part.train.without(held_out)) < len(part.train):
            left_out = len(part.train) - len(rest)
            log.info(f"Not training on {left_out:,} rows of env.data, as they are held out.")
            parts[name] = replace(part, train=rest)
    return TaskPlan(parts, learned)


def plan_evaluation(config: Config, learned: TaskIds = NO_TASKS) -> TaskPlan:
    files = {name: other or data for name, (data, other, *_) in _files(config).items()}
    parts = {name: Part(None, own and _untrained(own, learned)) for name, own in files.items()}
    return TaskPlan(parts, learned)


def plan_of_version_1(config: Config) -> TaskPlan:
    """A run of that format split its rows whatever they asked, and evaluated on the first."""
    parts = {}
    for name, (data, other, env, weight) in _files(config).items():
        if data and not other and config.eval.episodes:
            wanted = _held_out_count(config, env, len(data))
            held = choose_held_out(len(data), wanted, config.eval_seed, "tasks")
            data, other = data.where(~held), data.where(held)
        parts[name] = Part(data, other or data, weight)
    return TaskPlan(parts, in_file_order=True)


@contextmanager
def naming_part(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if name:
            raise InputError(f"mixture.{name}: {error}") from error
        raise


def load_files(env: EnvConfig) -> tuple[Tasks | None, Tasks | None]:
    """The tasks of `env.data`, and those given for evaluation."""
    files = task_files(env.data) if isinstance(env.data, str) else (env.data, None)
    data, other = (
        None if source is None else load_tasks(source, columns=env.columns)
        for source in (files[0], env.eval_data or files[1])
    )
    return data, other


def _files(config: Config) -> dict[str, tuple[Tasks | None, Tasks | None, EnvConfig, float]]:
    found = {}
    for name, part in config.environments.items():
        with naming_part(name):
            found[name] = *load_files(part.env), part.env, part.weight
    return found


def _held_out_count(config: Config, env: EnvConfig, tasks: int) -> int:
    if tasks < 2:
        raise InputError("env.data: one task cannot be split. Set eval.episodes=0.")
    return max(1, min(-(-config.eval.episodes // config.eval.samples), int(env.held_out * tasks)))


def _untrained(tasks: Tasks, learned: TaskIds) -> Tasks:
    if not 0 < len(rest := tasks.without(learned)) < len(tasks):
        return tasks
    log.info(f"Not evaluating on {len(tasks) - len(rest):,} rows that the model was trained on.")
    return rest


def _ids(files: Iterable[Tasks | None]) -> TaskIds:
    return np.concatenate([NO_TASKS, *(tasks.ids for tasks in files if tasks)])
