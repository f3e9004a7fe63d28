"""Post-train agents on exactly the tokens they saw."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rolltree.errors import InputError, RolltreeError, RunError

if TYPE_CHECKING:
    from rolltree.interop.export import export
    from rolltree.recipes.auditing import audit_environment
    from rolltree.recipes.config import Config, load_config
    from rolltree.recipes.evaluation import evaluate
    from rolltree.recipes.progress import Progress
    from rolltree.recipes.robot.driver import RobotPolicy
    from rolltree.recipes.training import train
    from rolltree.training.reward_model import train_reward_model

__all__ = [
    "Config",
    "InputError",
    "Progress",
    "RobotPolicy",
    "RolltreeError",
    "RunError",
    "audit_environment",
    "evaluate",
    "export",
    "load_config",
    "train",
    "train_reward_model",
]

# Imported on first use, so that `rolltree --help` and the action tokenizers start without them.
_HOMES = {
    "Config": "recipes.config",
    "Progress": "recipes.progress",
    "RobotPolicy": "recipes.robot.driver",
    "audit_environment": "recipes.auditing",
    "evaluate": "recipes.evaluation",
    "export": "interop.export",
    "train_reward_model": "training.reward_model",
    "load_config": "recipes.config",
    "train": "recipes.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rolltree' has no attribute {name!r}")
    return getattr(import_module(f"rolltree.{_HOMES[name]}"), name)
