"""The settings that name a file or a folder."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rolltree._util.settings import CODE_KEYS

DATA = ("env.data", "env.eval_data", "train.data")
FILES = (*DATA, "env.corpus", "model.chat_template", "model.response_template")
MODELS = ("model.name", "context.summary_model", "robot.reward_model", "train.teacher_model")
CODE = (*CODE_KEYS, "env.task", "env.expert")
_ALL = (*FILES, *MODELS, *CODE, "env.folder", "vllm.colocate")

Change = Callable[[str, str], str]
"""From a key and a path that it holds to the path to put there."""


def in_part(key: str) -> str:
    """`env.data` for `mixture.NAME.env.data`. Any other key stays as it is."""
    return re.sub(r"^mixture\.[^.]+\.", "", key)


def change_paths(settings: dict[str, Any], change: Change) -> None:
    for table, name in (key.split(".") for key in _ALL):
        if isinstance(values := settings.get(table), dict) and name in values:
            values[name] = with_paths_changed(f"{table}.{name}", values[name], change)
    parts = settings.get("mixture")
    for part in parts.values() if isinstance(parts, Mapping) else ():
        if isinstance(part, dict):
            change_paths(part, change)


def with_paths_changed(key: str, value: Any, change: Change) -> Any:
    key, value = in_part(key), str(value) if isinstance(value, Path) else value
    if key == "env.reward" and isinstance(value, Mapping):
        return {with_paths_changed(key, spec, change): weight for spec, weight in value.items()}
    if key == "env.reward" and isinstance(value, list | tuple):
        return [with_paths_changed(key, spec, change) for spec in value]
    if key not in _ALL or not isinstance(value, str) or not value or value.startswith("pattern:"):
        return value
    if key not in CODE:
        return change(key, value)
    file, _, name = value.rpartition(":")
    return f"{change(key, file)}:{name}" if file.endswith(".py") else value
