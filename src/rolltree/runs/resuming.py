"""What a resumed run may change, and what it must find as it was."""

import hashlib
import inspect
import json
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rolltree._util.outputs import is_run
from rolltree._util.settings import MAY_CHANGE, Section, flatten
from rolltree._util.usercode import load_object, name_of
from rolltree.config import Config, known_keys, paths
from rolltree.config.stored import stored_config
from rolltree.envs.registry import is_url
from rolltree.errors import InputError
from rolltree.models.config import ModelConfig
from rolltree.runs.folder import FORMAT_VERSION, RunFolder

log = logging.getLogger(__name__)

_CODE_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")


def as_it_began(config: Config, run: Path) -> Config:
    """For resuming a run of version 1. Defaults and recipes have changed since, so each key that
    the user does not give keeps its stored value.
    """
    record = json.loads((run / "run.json").read_bytes()) if is_run(run) else {}
    if record.get("split_version", record.get("format_version")) != 1:
        return config
    tables: dict[str, Any] = {}
    for name, stored in stored_config(run):
        if isinstance(stored, Section):
            table = getattr(config, name)
            given = {k for k in table.model_fields_set if f"{name}.{k}" not in config._recipes_keys}
            tables[name] = stored.model_copy(update={k: getattr(table, k) for k in given})
    if "compute_dtype" not in (model := tables["model"]).model_fields_set:
        tables["model"] = model.model_copy(update={"compute_dtype": _old_precision(model)})
    return config.model_copy(update=tables)


def _old_precision(model: ModelConfig) -> str:
    """A CPU computed in float32, however fast it was in bfloat16."""
    import torch

    on_cuda = model.device.startswith(("auto", "cuda")) and torch.cuda.is_available()
    return "auto" if on_cuda or model.dtype == "bfloat16" else "float32"


def step_to_resume_from(folder: RunFolder, config: Config) -> int:
    """A new run's config is stored first of all, so that one that is killed while it loads can be
    resumed.
    """
    if folder.blank:
        folder.begin("train", config)
        return 0
    before = _check_settings(folder, config)
    done, steps = folder.last_checkpoint(), config.train.steps
    if done > steps:
        raise InputError(f"train.steps: {folder.path} is at step {done} already.")
    if folder.finished(config):
        return steps
    folder.status.step = done
    trained = [line["step"] for line in folder.logged() if line.get("loss") is not None]
    if (last := max(trained, default=0)) <= done:
        return done
    summary, every = folder.summary(), before.train.checkpoint_every
    has_model = summary["steps"] > done if summary else (folder.path / "model").exists()
    was_saved = not done and every and any(step % every == 0 for step in trained[:-1])
    if has_model or was_saved:
        model = f" --set model.name={folder.path / 'model'}" if has_model else ""
        raise InputError(
            f"cannot resume {folder.path}: it reached step {last}, and has no checkpoint of "
            f"that. Resuming would erase its results. Train into a new --out{model}"
        )
    log.warning(f"Steps {done + 1} to {last} have no checkpoint, and are done again.")
    return done


def changed_inputs(
    folder: RunFolder, data: Mapping[str, str], code: Mapping[str, str], done: int
) -> list[str]:
    """What has changed since the run last went on. Data and weights may, only before step 1."""
    record = folder.record()
    changed = [key for key, then in record.get("data", {}).items() if data.get(key) != then]
    if changed and done:
        what = "the weights of {} have" if changed[0] in paths.MODELS else "{} has"
        raise InputError(
            f"cannot resume {folder.path}: {what.format(changed[0])} changed since it began."
        )
    return changed + [
        name for name, then in record.get("code", {}).items() if code.get(name) != then
    ]


def code_fingerprints(config: Config) -> dict[str, str]:
    """By name, hashes of the user's files and functions that decide what an episode earns."""
    found = defaultdict(set)
    for name, content in _code(config):
        found[name].add(hashlib.sha256(content).hexdigest()[:16])
    return {name: " ".join(sorted(hashes)) for name, hashes in sorted(found.items())}


def _check_settings(folder: RunFolder, config: Config) -> Config:
    record = folder.record()
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder.path}: a newer release wrote this run. Upgrade rolltree.")
    if record.get("command") != "train":
        raise InputError(f"{folder.path} holds an evaluation, not a run to resume.")
    stored = folder.config()
    before, now = (dict(flatten(each.as_stored())) for each in (stored, config))
    then, here = (_wherever(each) for each in (stored, config))
    free = {key for key, field in known_keys().items() if MAY_CHANGE in field.metadata}
    if is_url(stored.env.name) and is_url(config.env.name):
        free |= {"env.name", "env.retry_seconds"}
    for key in sorted((then | here).keys() - free):
        old, new = before.get(key), now.get(key)
        # Without a fingerprint, only its place tells a model from another of the same name.
        by_place = key in paths.MODELS and key not in record["data"] and Path(old or "").exists()
        # repr, as NaN is not equal to NaN.
        same = then.get(key) == here.get(key) or repr(then.get(key)) == repr(here.get(key))
        if not same or (by_place and old != new):
            raise InputError(
                f"cannot resume {folder.path}: {key} was {old!r}, and is now {new!r}. A run "
                f"keeps that setting. To go on without the change: {folder.resume_command}"
            )
    return stored


def _wherever(config: Config) -> dict[str, Any]:
    """The settings without the folders that their files are in, as a project may be moved."""
    settings = config.as_stored()
    paths.change_paths(settings, lambda key, path: "" if key == "env.folder" else Path(path).name)
    return dict(flatten(settings))


def _code(config: Config) -> Iterator[tuple[str, bytes]]:
    folders: set[Path] = set()
    files: set[Path] = set()

    def note(key: str, path: str) -> str:
        if key in paths.CODE or key == "env.folder":
            folders.add(Path(path).parent if key in paths.CODE else Path(path))
        elif key in paths.FILES and key not in paths.DATA:
            files.update([Path(path), *Path(path).rglob("*")])
        return path

    paths.change_paths(config.as_stored(), note)
    yield from ((file.name, file.read_bytes()) for file in files if file.is_file())
    # The script that calls `train` changes with every setting.
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").absolute()
    for folder in folders:
        packages = (
            path for init in folder.glob("*/__init__.py") for path in init.parent.rglob("*")
        )
        for path in (*folder.glob("*"), *packages):
            if path.suffix in _CODE_SUFFIXES and path.is_file() and path != script:
                yield str(path.relative_to(folder)), path.read_bytes()
    for spec in _importable(config):
        with suppress(InputError, OSError, TypeError):  # Not all code has a source.
            value = getattr(value := load_object(spec), "func", value)
            module = inspect.getmodule(value)
            own = value if module is None or module.__name__ == "__main__" else module
            yield name_of(value), inspect.getsource(own).encode()


def _importable(config: Config) -> Iterator[Any]:
    """The code that is given as an object, or as `module:name`."""
    specs = [config.context.condenser, config.group_reward.name]
    for env in (part.env for part in config.environments.values()):
        specs += [env.name, getattr(env, "function", None)]
        specs += env.reward if isinstance(env.reward, dict) else [env.reward]
    for spec in specs:
        place = spec.rpartition(":")[0] if isinstance(spec, str) else ""
        if callable(spec) or (place.replace(".", "").isidentifier() and not place.endswith(".py")):
            yield spec
