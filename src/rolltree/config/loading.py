"""From a recipe or a TOML file, with overrides, to a checked config."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pydantic

from rolltree._util.key_hints import meant
from rolltree._util.outputs import is_run
from rolltree._util.settings import flatten
from rolltree.config import paths
from rolltree.config.schema import Config, keys_with_objects, known_keys
from rolltree.config.stored import updated
from rolltree.datasets.text import read_text
from rolltree.envs.config import EnvConfig
from rolltree.envs.registry import BUILT_IN, model_hook
from rolltree.errors import InputError, did_you_mean
from rolltree.models.config import SCRATCH

MAX_CONFIG_BYTES = 1 << 20
RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.toml"))}
RECIPES["dispatch-mini"] = RECIPES["demo"]

_MAY_HOLD_SECRETS = ("vllm.urls", "endpoint.url")
_CUTS_THE_TAIL = ("top_p", "top_k", "min_p")


def load_config(source: str | Path, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Config:
    """Read a recipe, by name, or a TOML file.

    `overrides` are "key=value" texts, or a mapping of dotted keys to values. Paths in a file
    start from its folder, and paths in overrides from the working directory. A value may be the
    class, function, list of rows or data set itself, where a file would name one.
    """
    changes = dict(overrides) if isinstance(overrides, Mapping) else dict(map(_parse, overrides))
    path = RECIPES.get(str(source), Path(source))
    settings = _read(path)
    if run := path.name == "config.toml" and is_run(path.parent):
        settings = updated(settings, path.parent)
    for key in keys_with_objects(settings):
        if not any(f"{key}.".startswith(f"{changed}.") for changed in changes):
            raise InputError(
                f"{path}: {key} was an object in Python, which a file cannot hold. Give it again, "
                f'as in rolltree.load_config(path, {{"{key}": ...}}).'
            )
    names_folder = "env.folder" in dict(flatten(settings))
    _note_agents_folders(settings, path.parent)
    paths.change_paths(settings, partial(_anchored, path.parent))
    in_file = copy.deepcopy(settings)
    _forget_replaced_environment(settings, changes)
    if {"env.command", "env.function"} & changes.keys() and not names_folder:
        changes.setdefault("env.folder", ".")
    for key, value in changes.items():
        _put(settings, key, paths.with_paths_changed(key, value, partial(_anchored, Path())))
    _note_agents_folders(settings, Path())
    try:
        if hook := Config.model_validate(settings).model_hook:
            hook.adapt_settings(settings, changes)
        config = _without_displaced_keys(settings, in_file, changes)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][: 4 if problem["loc"][0] == "mixture" else 2]))
        place = "" if any(key.startswith(k) or k.startswith(key) for k in changes) else f"{path}: "
        raise InputError(f"{place}{key}: {_explain(key, problem)}") from error
    config._run = path.parent.absolute() if run else None
    if str(source) in RECIPES:
        config._recipes_keys = frozenset(dict(flatten(in_file)).keys() - changes.keys())
    return config


def _without_displaced_keys(
    settings: dict[str, Any], in_file: dict[str, Any], changes: dict[str, Any]
) -> Config:
    """An override such as `train.algorithm` takes with it the file's keys that depended on it."""
    displaced = Config.model_validate(settings).unread_keys().keys() - changes.keys()
    with suppress(ValueError):  # The file alone need not be valid.
        displaced -= Config.model_validate(in_file).unread_keys().keys()
    for table, name in (key.split(".") for key in displaced):
        settings.get(table, {}).pop(name, None)
    return Config.model_validate(settings)


def _forget_replaced_environment(settings: dict[str, Any], changes: dict[str, Any]) -> None:
    """What a config says of a built-in environment does not hold for another in its place."""
    env = settings.get("env")
    name = env.get("name") if isinstance(env, dict) else None
    if env and name in tuple(BUILT_IN) and changes.get("env.name", name) != name:
        settings["env"] = {k: v for k, v in env.items() if k in EnvConfig.model_fields}
        _put(settings, "eval.baselines", [])
        if not model_hook(EnvConfig(name=name)):  # Any robot's state is all in its observation.
            _put(settings, "context.history", True)


def _note_agents_folders(settings: dict[str, Any], folder: Path) -> None:
    """An agent runs in the folder from which it was named: the config's, or the working one."""
    shared, parts = settings.get("env", {}), settings.get("mixture", {})
    if not (isinstance(shared, dict) and isinstance(parts, dict)):
        return
    for env in (shared, *(part.get("env") for part in parts.values() if isinstance(part, dict))):
        if isinstance(env, dict) and {"command", "function"} & env.keys():
            is_shared = env.get("name", shared.get("name")) == shared.get("name")
            if (shared | env).get("name") == "agent" and not (is_shared and "folder" in shared):
                env.setdefault("folder", str(folder.absolute()))


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        hint = did_you_mean(str(path), RECIPES) or f" The recipes are {', '.join(RECIPES)}."
        raise InputError(f"{path}: no such recipe or file.{hint}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: a config may have up to {MAX_CONFIG_BYTES >> 20} MB.")
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not (key := key.strip()):
        raise InputError(f"--set {override}: expected KEY=VALUE, such as train.steps=10.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key, {"True": True, "False": False}.get(text, text)
    field = known_keys().get(key)
    is_text = field and (field.annotation in (str, str | None) or key in (*paths.FILES, "env.name"))
    return key, text if is_text and not isinstance(value, str) else value


def _put(settings: dict[str, Any], key: str, value: Any) -> None:
    *tables, name = key.split(".")
    for table in tables:
        settings = settings.setdefault(table, {})
        if not isinstance(settings, dict):
            raise InputError(f"{key}: {table} is a value, not a table.")
    settings[name] = value


def _anchored(base: Path, key: str, value: str) -> str:
    """A path made absolute, so that the run's config.toml works from anywhere."""
    path = base / Path(value).expanduser()
    is_name = (key, value) == ("model.name", SCRATCH) or not path.exists()
    return value if is_name and key not in paths.CODE else str(path.absolute())


def _explain(key: str, problem: Any) -> str:
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ")
        hidden = isinstance(problem["input"], Mapping) or key in _MAY_HOLD_SECRETS
        given = "" if hidden else f", not {' '.join(repr(problem['input']).split()):.80}"
        return f"{message[0].lower()}{message[1:]}{given}."
    if key.endswith(_CUTS_THE_TAIL):
        return (
            "not supported: training needs the whole distribution. Lower the temperature. "
            "Evaluation has eval.top_p and eval.top_k."
        )
    if key.startswith("mixture."):
        return "unknown key. A part of a mixture has a weight, and a table env."
    if key == "train.beta":
        return "unknown key. GRPO's is train.kl, and DPO's is train.dpo_beta."
    table, _, name = key.partition(".")
    if table in ("vllm", "endpoint") and name in ("key", "api_key"):
        return f"keys are never stored. Name an environment variable as {table}.key_variable."
    if isinstance(problem["input"], Mapping):
        key = next(flatten(problem["input"], f"{key}."), [key])[0]
    return "unknown key." + meant(key, known_keys())
