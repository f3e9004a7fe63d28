"""The parts of a rollout, built from its config. What is quick to check is checked first."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from rolltree._util.usercode import load_object
from rolltree.chat.template import Chat
from rolltree.config import Config
from rolltree.envs.config import EnvConfig
from rolltree.envs.protocol import SelfPlaying
from rolltree.envs.registry import environment_factory, first_instance, model_hook
from rolltree.errors import InputError, did_you_mean
from rolltree.rollout.endpoint import EndpointSampler
from rolltree.rollout.memory import structured_memory
from rolltree.rollout.runner import RolloutSetup, play_environment
from rolltree.rollout.samplers import ModelSampler, RandomSampler, ScriptedSampler, TurnSampler
from rolltree.rollout.tasks import naming_part

PolicyName = Literal["model", "random", "scripted", "endpoint"]

DEFAULT_WINDOW = 16_000
_CONDENSERS = {
    **dict.fromkeys(("none", "last_turns", "summary", "endpoint")),
    "memory": structured_memory,
}


def prepare_setup(config: Config) -> Callable[[Chat, int | None], RolloutSetup]:
    """Check the environment now. The result takes the model's chat and window, once loaded."""
    parts, hook = {}, config.model_hook
    for part_name, part in config.environments.items():
        with naming_part(part_name):
            parts[part_name] = environment_setup(part.env)
            if hook and not model_hook(part.env):
                raise InputError("env.name: it is no robot, and robots mix only with robots.")
    name = config.context.condenser
    if isinstance(name, str) and name not in _CONDENSERS and ":" not in name:
        hint = did_you_mean(name, _CONDENSERS) or f" Use {', '.join(_CONDENSERS)} or file.py:name."
        raise InputError(f"context.condenser: there is no condenser {name}.{hint}")
    condenser = _CONDENSERS[name] if name in _CONDENSERS else load_object(name)
    if config.context.summary_model and name != "summary":
        raise InputError("context.summary_model is used only with context.condenser=summary.")
    writer = EndpointSampler(config.endpoint, 0.0) if name == "endpoint" else None

    def setup(chat: Chat, model_limit: int | None) -> RolloutSetup:
        size = window_size(config, model_limit)
        if (most := config.rollout.reply_limit()) >= size:
            raise InputError(
                f"rollout.max_new_tokens ({most}) leaves no room for a prompt "
                f"in a window of {size} tokens."
            )
        summariser = (writer, chat, max(size, DEFAULT_WINDOW)) if writer else _summariser(config)
        bound, reward = parts, None
        if hook:
            reward = hook.learned_reward(config)
            bound = {
                key: own | {"factory": hook.bind_model(own["factory"], config, chat, reward)}
                for key, own in parts.items()
            }
        shared = RolloutSetup(
            chat=chat,
            rollout=config.rollout,
            context=config.context,
            max_tokens=size,
            condenser=condenser,
            summariser=summariser,
            deterministic=config.deterministic,
            learned_reward=reward,
            **next(iter(bound.values())),
        )
        if config.mixture:
            return replace(shared, mixture={n: replace(shared, **own) for n, own in bound.items()})
        return shared

    return setup


def environment_setup(env: EnvConfig) -> dict[str, Any]:
    """The fields of `RolloutSetup` that differ between the parts of a mixture."""
    factory = environment_factory(env, agents=True)
    first: Any = first_instance(env, factory)
    play = first.play if isinstance(first, SelfPlaying) else play_environment
    return {"factory": factory, "play": play, "success_reward": env.success_reward}


def window_size(config: Config, model_limit: int | None) -> int:
    asked = config.context.max_tokens
    if asked and model_limit and asked > model_limit:
        raise InputError(f"context.max_tokens: {asked} is past the model's limit of {model_limit}.")
    return asked or _default_window(model_limit)


def _default_window(model_limit: int | None) -> int:
    return min(DEFAULT_WINDOW, model_limit or DEFAULT_WINDOW)


def other_sampler(config: Config, name: str) -> TurnSampler:
    """A policy other than the run's own model."""
    if name == "endpoint":
        return EndpointSampler(config.endpoint, config.eval.temperature)
    if name not in ("random", "scripted"):
        raise InputError(f"the policy is model, random, scripted or endpoint, not {name!r}.")
    return RandomSampler() if name == "random" else ScriptedSampler()


def _summariser(config: Config) -> tuple[TurnSampler, Chat, int] | None:
    if config.context.summary_model is None:
        return None
    from rolltree.engines.local import LocalEngine
    from rolltree.models.config import ModelConfig
    from rolltree.models.loading import load_policy

    shared = config.model.model_dump(
        include={"device", "dtype", "compute_dtype", "trust_remote_code"}
    )
    policy = load_policy(ModelConfig(name=config.context.summary_model, **shared), training=False)
    engine = LocalEngine(policy, cache_mb=config.rollout.cache_mb, lockstep=config.deterministic)
    return ModelSampler(engine, 0.0), policy.chat, _default_window(policy.max_tokens)
