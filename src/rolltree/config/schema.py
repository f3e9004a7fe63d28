"""All the tables of a config, and what their keys say of themselves."""

from pathlib import Path
from typing import Any

import pydantic
import tomli_w
from pydantic import Field
from pydantic.fields import FieldInfo

from rolltree._util.settings import OnlyWith, Section, as_stored, describes_object
from rolltree.config.robot import RobotConfig
from rolltree.config.rollout import ContextConfig, EvalConfig, GroupRewardConfig, RolloutConfig
from rolltree.config.train import ALGORITHMS, TrainConfig
from rolltree.engines.config import EndpointConfig, VllmConfig
from rolltree.envs.config import EnvConfig, MixturePart, with_shared_env
from rolltree.envs.protocol import ModelHook
from rolltree.envs.registry import model_hook
from rolltree.models.config import ModelConfig


class Config(Section):
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the tasks, the samples and LoRA's first weights."""
    deterministic: bool = False
    """Make batches independent of timing, so that a run repeats bit for bit."""
    model: ModelConfig = ModelConfig()
    env: EnvConfig = EnvConfig()
    mixture: dict[str, MixturePart] = Field(default={})
    """Named tables, each with a `weight` and an `env` of its own, to play in place of `[env]`."""
    group_reward: GroupRewardConfig = GroupRewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    context: ContextConfig = ContextConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    vllm: VllmConfig = VllmConfig()
    endpoint: EndpointConfig = EndpointConfig()
    robot: RobotConfig = RobotConfig()

    _run: Path | None = None
    """The run whose stored config this was read from."""
    _recipes_keys: frozenset[str] = frozenset()
    """The keys that a recipe set, and not the user."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _inherit_env(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and isinstance(parts := settings.get("mixture"), dict):
            shared = settings.get("env", {})
            return settings | {"mixture": {k: with_shared_env(v, shared) for k, v in parts.items()}}
        return settings

    def to_toml(self) -> str:
        settings = self._read_settings()
        if not self.mixture:
            del settings["mixture"]
        if self.robot == RobotConfig() and not self.is_robot:
            del settings["robot"]
        return tomli_w.dumps(settings)

    def as_stored(self) -> dict[str, Any]:
        """The settings in effect as plain values, with a description for each Python object."""
        # Only a user's algorithm knows its keys, and looking at a run must not load its code.
        return self._read_settings() if self.train.algorithm in ALGORITHMS else as_stored(self)

    def _read_settings(self) -> dict[str, Any]:
        settings = as_stored(self)
        for table, name in (key.split(".") for key in self.unread_keys()):
            settings[table].pop(name, None)
        return settings

    def unread_keys(self) -> dict[str, str]:
        """The keys that training does not read with these settings, each with what it needs."""
        return {
            key: mark.condition
            for key, field in known_keys().items()
            for mark in reversed(field.metadata)
            if isinstance(mark, OnlyWith) and not mark.holds(self.train)
        }

    @property
    def stored_in(self) -> Path | None:
        return self._run

    @property
    def environments(self) -> dict[str, MixturePart]:
        """The parts of the mixture by name. Without one, `[env]` is a part with no name."""
        return dict(sorted(self.mixture.items())) or {"": MixturePart(env=self.env)}

    @property
    def has_env(self) -> bool:
        return bool(self.env.name or self.mixture)

    @property
    def eval_seed(self) -> int:
        return self.seed if self.eval.seed is None else self.eval.seed

    @property
    def format_weight(self) -> float:
        """The weight of the format loss, which is 0 where sampling is not constrained."""
        constrained = self.rollout.legal_actions_only or self.rollout.reply_format
        return self.train.format_weight if constrained else 0.0

    @property
    def eval_is_constrained(self) -> bool:
        """A model that is not taught its legal actions needs them wherever it is used."""
        return self.rollout.legal_actions_only and not self.train.format_weight

    @property
    def model_hook(self) -> type[ModelHook] | None:
        return next(filter(None, (model_hook(p.env) for p in self.environments.values())), None)

    @property
    def is_robot(self) -> bool:
        return self.model_hook is not None


def known_keys() -> dict[str, FieldInfo]:
    keys: dict[str, FieldInfo] = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            keys |= {f"{name}.{k}": f for k, f in type(field.default).model_fields.items()}
        else:
            keys[name] = field
    return keys


def keys_with_objects(settings: dict[str, Any]) -> list[str]:
    """The stored settings that only describe the Python object that stood there."""
    tables = {name: table for name, table in settings.items() if isinstance(table, dict)}
    for name, part in tables.pop("mixture", {}).items():
        if isinstance(part, dict) and isinstance(part.get("env"), dict):
            tables[f"mixture.{name}.env"] = part["env"]
    return [f"{n}.{k}" for n, table in tables.items() for k in table if describes_object(table[k])]
