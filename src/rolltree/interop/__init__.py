"""Episodes and environments in the forms that other trainers take."""

from typing import Any

from rolltree.interop.verl import to_dataproto

__all__ = ["to_dataproto", "to_trl_environment"]


def to_trl_environment(name: str, *, tool_seconds: float = 60, **options: Any) -> type[Any]:
    """A class for `GRPOTrainer(environment_factory=...)`, from what `[env]` in a config holds."""
    # Imported here, so that `to_dataproto` works beside verl without our other dependencies.
    from rolltree.envs.config import EnvConfig
    from rolltree.interop.trl_environment import trl_class

    return trl_class(EnvConfig(name=name, **options), tool_seconds)
