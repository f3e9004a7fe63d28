"""A run's config: a recipe or a TOML file, with overrides, checked."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import tomli_w

from rolltree.datasets.text import read_text
from rolltree.engines.config import EndpointConfig, VllmConfig
from rolltree.envs.config import EnvConfig
from rolltree.envs.registry import ROBOTS
from rolltree.errors import InputError, did_you_mean
from rolltree.models.config import SCRATCH, ModelConfig
from rolltree.recipes.robot.config import RobotConfig
from rolltree.recipes.robot.recordings import use_recording
from rolltree.rollout.config import ContextConfig, EvalConfig, RolloutConfig
from rolltree.settings import Section
from rolltree.training.config import TrainConfig

MAX_CONFIG_BYTES = 1 << 20
RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

_FILES = ("env.data", "env.eval_data", "env.corpus", "train.data", "model.chat_template")
_FOLDERS_OR_NAMES = ("model.name", "context.summary_model", "env.folder", "robot.reward_model")
_CODE = ("env.name", "env.reward", "context.condenser", "env.task", "env.expert")
_MAY_HOLD_SECRETS = ("vllm.urls", "endpoint.url")
_CUTS_THE_TAIL = ("top_p", "top_k", "min_p")


class Config(Section):
    seed: int = pydantic.Field(default=0, ge=0, lt=2**63)
    """Decides the tasks, the samples and LoRA's first weights."""
    deterministic: bool = False
    """Make batches independent of timing, so that a run repeats bit for bit."""
    model: ModelConfig = ModelConfig()
    env: EnvConfig = EnvConfig()
    rollout: RolloutConfig = RolloutConfig()
    context: ContextConfig = ContextConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    vllm: VllmConfig = VllmConfig()
    endpoint: EndpointConfig = EndpointConfig()
    robot: RobotConfig = RobotConfig()

    def to_toml(self) -> str:
        unused = {"robot"} if self.robot == RobotConfig() and not self.is_robot else set()
        return tomli_w.dumps(self.model_dump(exclude_none=True, exclude=unused))

    @property
    def is_robot(self) -> bool:
        return self.env.name in ROBOTS


def load_config(source: str | Path, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Config:
    """Read a recipe, by name, or a TOML file.

    `overrides` are "key=value" texts, or a mapping of dotted keys to values. Paths in a file
    start from its folder, and paths in overrides from the working directory.
    """
    changes = dict(overrides) if isinstance(overrides, Mapping) else dict(map(_parse, overrides))
    path = RECIPES.get(str(source), Path(source))
    settings = _read(path)
    if str(source) in RECIPES:
        # A recipe's [generated] tables tune it to its own tasks, and would not suit a user's.
        tuned = dict(flatten(settings.pop("generated", {})))
        if changes.get("env.name", settings["env"]["name"]) != settings["env"]["name"]:
            settings["env"] = {}
        elif not changes.keys() & {"env.data", "env.eval_data"}:
            changes = tuned | changes
        if "train.data" in changes:
            settings.get("train", {}).pop("sft_steps", None)
            if source == "robot":
                use_recording(settings, changes)
    for key, value in list(_paths_in(settings)):
        _put(settings, key, _anchored(key, value, path.parent))
    for key, value in changes.items():
        _put(settings, key, _anchored(key, value, Path()))
    try:
        return Config.model_validate(settings)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        place = "" if any(key.startswith(k) or k.startswith(key) for k in changes) else f"{path}: "
        raise InputError(f"{place}{key}: {_explain(key, problem)}") from error


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def known_keys() -> dict[str, pydantic.fields.FieldInfo]:
    keys: dict[str, pydantic.fields.FieldInfo] = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            keys |= {f"{name}.{k}": f for k, f in type(field.default).model_fields.items()}
        else:
            keys[name] = field
    return keys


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
    is_text = field and field.annotation in (str, str | None)
    return key, text if is_text and not isinstance(value, str) else value


def _put(settings: dict[str, Any], key: str, value: Any) -> None:
    *tables, name = key.split(".")
    for table in tables:
        settings = settings.setdefault(table, {})
        if not isinstance(settings, dict):
            raise InputError(f"{key}: {table} is a value, not a table.")
    settings[name] = value


def _paths_in(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key in (*_FILES, *_FOLDERS_OR_NAMES, *_CODE):
        table, name = key.split(".")
        if isinstance(settings.get(table), Mapping) and name in settings[table]:
            yield key, settings[table][name]


def _anchored(key: str, value: Any, base: Path) -> Any:
    """A path made absolute, so that the run's config.toml works from anywhere."""
    value = str(value) if isinstance(value, Path) else value
    if key == "env.reward" and isinstance(value, Mapping):
        return {_anchored(key, spec, base): weight for spec, weight in value.items()}
    if not isinstance(value, str) or not value or value.startswith("pattern:"):
        return value
    if (key, value) == ("model.name", SCRATCH):
        return value
    file, colon, name = value.rpartition(":") if key in _CODE else (value, "", "")
    if key in _FILES or key in _FOLDERS_OR_NAMES or (key in _CODE and file.endswith(".py")):
        for path in (base / Path(file).expanduser(), Path(file)):
            if path.exists():
                return f"{path.absolute()}{colon}{name}"
    return value


def _explain(key: str, problem: Any) -> str:
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ")
        hidden = isinstance(problem["input"], Mapping) or key in _MAY_HOLD_SECRETS
        given = "" if hidden else f", not {problem['input']!r:.80}"
        return f"{message[0].lower()}{message[1:]}{given}."
    if key.endswith(_CUTS_THE_TAIL):
        return "not supported: training needs the whole distribution. Lower the temperature."
    if key == "train.beta":
        return "unknown key. GRPO's is train.kl, and DPO's is train.dpo_beta."
    table, _, name = key.partition(".")
    if table in ("vllm", "endpoint") and name in ("key", "api_key"):
        return f"keys are never stored. Name an environment variable as {table}.key_variable."
    if isinstance(problem["input"], Mapping) and problem["input"]:
        key = f"{key}.{next(iter(problem['input']))}"
    elsewhere = [known for known in known_keys() if known.endswith("." + key.rpartition(".")[2])]
    return "unknown key." + (did_you_mean(key, elsewhere) or did_you_mean(key, known_keys()))
