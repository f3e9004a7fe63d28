"""A run's `config.toml`, as today's keys say it, wherever the run has been moved to."""

import json
import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from rolltree.config.paths import change_paths
from rolltree.config.schema import Config
from rolltree.episodes import EpisodeStore
from rolltree.errors import InputError, describe


def stored_config(run: Path) -> Config:
    path = run / "config.toml"
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return Config.model_validate(updated(settings, run))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {describe(error)}") from error


def updated(settings: dict[str, Any], run: Path) -> dict[str, Any]:
    record = json.loads((run / "run.json").read_bytes())
    if record["format_version"] == 1:
        _from_version_1(settings, run)
    if began_in := record.get("folder"):
        change_paths(settings, lambda _, path: _followed(path, began_in, run))
    return settings


def _followed(path: str, began_in: str, run: Path) -> str:
    """A path that is gone is looked for where it would be if it had moved with the run."""
    if not os.path.isabs(path) or os.path.exists(path):
        return path
    moved = os.path.normpath(run.resolve() / os.path.relpath(path, began_in))
    return moved if os.path.exists(moved) else path


def _from_version_1(settings: dict[str, Any], run: Path) -> None:
    if (model := settings.setdefault("model", {})).get("tool_format", "auto") == "auto":
        # `auto` came to know more families' own formats, so only the episodes tell what it chose.
        stores = (EpisodeStore(run / name / "episodes") for name in ("evaluations/before", ""))
        first = next((episode for store in stores for episode in store), None)
        model["tool_format"] = "builtin" if first and first.builtin_tools else "native"
    rollout, train = settings.setdefault("rollout", {}), settings.setdefault("train", {})
    rollout.setdefault("adaptive", False)
    # The legal actions were taught only to a model that was evaluated without them.
    evaluated_free = settings.get("eval", {}).pop("legal_actions_only", None) is False
    untaught = rollout.get("legal_actions_only") and not evaluated_free
    train.setdefault("format_weight", float(bool(rollout.get("reply_format")) or not untaught))
    # Keys without effect were accepted, and stored.
    with suppress(ValueError):
        for table, name in (k.split(".") for k in Config.model_validate(settings).unread_keys()):
            settings.get(table, {}).pop(name, None)
