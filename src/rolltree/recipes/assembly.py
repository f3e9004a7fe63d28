"""The parts of a run, built from its config. What is quick to check is checked first."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rolltree.chat.template import Chat
from rolltree.datasets import Tasks, load_tasks
from rolltree.datasets.folders import task_files
from rolltree.engines.protocol import Engine
from rolltree.envs.registry import environment_factory, first_instance
from rolltree.envs.usercode import load_object
from rolltree.errors import InputError, did_you_mean
from rolltree.recipes.config import Config
from rolltree.recipes.folder import RunFolder
from rolltree.recipes.robot.equipment import equipped
from rolltree.rollout.actors import Actor, ModelActor, RandomActor, ScriptedActor
from rolltree.rollout.endpoint import EndpointActor
from rolltree.rollout.loop import Stage
from rolltree.rollout.memory import structured_memory
from rolltree.training.ranks import Ranks

if TYPE_CHECKING:
    from rolltree.engines.local import LocalEngine
    from rolltree.models.policy import Policy

DEFAULT_WINDOW = 16_000
_CONDENSERS = {
    **dict.fromkeys(("none", "last_turns", "summary", "endpoint")),
    "memory": structured_memory,
}


@dataclass(frozen=True)
class TaskSplit:
    training: Tasks | None
    evaluation: Tasks | None

    @classmethod
    def load(cls, config: Config, *, hold_out: bool) -> "TaskSplit":
        env = config.env
        files = task_files(env.data) if env.data is not None else (None, None)
        data, other = (
            load_tasks(path, columns=env.columns) if path is not None else None
            for path in (files[0], env.eval_data or files[1])
        )
        if data and not other and hold_out:
            if len(data) < 2:
                raise InputError(f"{env.data}: one task cannot be split. Set eval.episodes=0.")
            wanted = -(-config.eval.episodes // config.eval.samples)
            count = max(1, min(wanted, int(env.held_out * len(data))))
            data, other = data.split(count, config.seed)
        return cls(data, other or data)


def prepare_stage(config: Config) -> Callable[[Chat, int | None], Stage]:
    """Check the environment now. The result takes the model's chat and window, once loaded."""
    factory = environment_factory(config.env)
    first_instance(config.env, factory)
    name = config.context.condenser
    if name not in _CONDENSERS and ":" not in name:
        hint = did_you_mean(name, _CONDENSERS) or f" Use {', '.join(_CONDENSERS)} or file.py:name."
        raise InputError(f"context.condenser: there is no condenser {name}.{hint}")
    condenser = _CONDENSERS[name] if name in _CONDENSERS else load_object(name)
    if config.context.summary_model and name != "summary":
        raise InputError("context.summary_model is used only with context.condenser=summary.")
    writer = EndpointActor(config.endpoint, 0.0) if name == "endpoint" else None

    def stage(chat: Chat, model_limit: int | None) -> Stage:
        size = window_size(config, model_limit)
        if config.rollout.max_new_tokens >= size:
            raise InputError(
                f"rollout.max_new_tokens ({config.rollout.max_new_tokens}) leaves no room for a "
                f"prompt in a window of {size} tokens."
            )
        make = equipped(factory, config, chat)
        parts = (make, chat, config.rollout, config.context, size, config.env.success_reward)
        summariser = (writer, chat, max(size, DEFAULT_WINDOW)) if writer else _summariser(config)
        return Stage(*parts, condenser, summariser, config.deterministic)

    return stage


def window_size(config: Config, model_limit: int | None) -> int:
    asked = config.context.max_tokens
    if asked and model_limit and asked > model_limit:
        raise InputError(f"context.max_tokens: {asked} is past the model's limit of {model_limit}.")
    return asked or _default_window(model_limit)


def _default_window(model_limit: int | None) -> int:
    return min(DEFAULT_WINDOW, model_limit or DEFAULT_WINDOW)


def local_engine(config: Config, policy: "Policy") -> "LocalEngine":
    from rolltree.engines.local import LocalEngine

    return LocalEngine(policy, cache_mb=config.rollout.cache_mb, lockstep=config.deterministic)


def model_actor(config: Config, engine: Engine, temperature: float) -> Actor:
    rollout = config.rollout
    return ModelActor(engine, temperature, rollout.legal_actions_only, rollout.min_new_tokens)


def other_actor(config: Config, name: str) -> Actor:
    """A policy other than the run's own model."""
    if name == "endpoint":
        return EndpointActor(config.endpoint, config.eval.temperature)
    if name not in ("random", "scripted"):
        raise InputError(f"the policy is model, random, scripted or endpoint, not {name!r}.")
    return RandomActor() if name == "random" else ScriptedActor()


def claim_folder(
    ranks: Ranks, stack: ExitStack, out: str | Path | None, kind: str, *, resume: bool = False
) -> RunFolder:
    """The folder, which rank 0 holds until `stack` closes."""
    folder = RunFolder(ranks.lead(lambda: RunFolder.named(out, kind).path))
    ranks.lead(lambda: stack.enter_context(folder.claimed(resume=resume)))
    return folder


def _summariser(config: Config) -> tuple[Actor, Chat, int] | None:
    if config.context.summary_model is None:
        return None
    from rolltree.models.config import ModelConfig
    from rolltree.models.loading import load_policy

    shared = config.model.model_dump(include={"device", "dtype", "trust_remote_code"})
    policy = load_policy(ModelConfig(name=config.context.summary_model, **shared), training=False)
    actor = ModelActor(local_engine(config, policy), 0.0)
    return actor, policy.chat, _default_window(policy.max_tokens)
