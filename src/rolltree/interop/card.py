"""A model's README.md, in the hub's format: its base, its data, its settings and its scores.

A card is made to be published. So it takes only numbers, plain words and the last part of a path
from a config, and never a command, a URL, an option of the user's own or an error's text.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from huggingface_hub import EvalResult, ModelCardData

from rolltree._util.files import write_text
from rolltree._util.outputs import is_run
from rolltree._util.settings import describes_object, flatten
from rolltree.config import Config, known_keys, paths
from rolltree.config.stored import stored_config
from rolltree.errors import InputError
from rolltree.models.config import QUANTIZATION_RECORD
from rolltree.rollout.scores import coverage

Library = Literal["transformers", "peft", "gguf"]

_TABLES = ("model", "rollout", "context", "train", "eval", "group_reward")
_PATHS, _ELSEWHERE = (*paths.FILES, *paths.MODELS, *paths.CODE), ("model.name", "train.data")
_WEIGHT = r"mixture\.[^.]+\.weight"
_ALWAYS = ("seed", "model.lora_rank", "train.algorithm", "train.steps", "train.learning_rate")
_USE = "## Use"
_COMMANDS = {
    "transformers": "transformers serve . --host 127.0.0.1",
    "peft": "rolltree host .",
    "gguf": "ollama create NAME --quantize q8_0",
}


def write_card(folder: Path, weights: Path, run: Path | None, library: Library) -> None:
    """For the model in `folder`, which was made from `weights`. Those may lie in a `run`."""
    base = _base_of(str(weights)) or (_base_of(stored_config(run).model.name) if run else None)
    data = ModelCardData(base_model=base, library_name=library, tags=["rolltree"])
    origin = f"[{base}](https://huggingface.co/{base})" if base else "a local model"
    lines = [f"# {base.rpartition('/')[2] if base else 'A model'}, trained with rolltree", ""]
    if (weights / QUANTIZATION_RECORD).is_file() or (run and stored_config(run).model.quantize):
        origin += ", quantised to 4 bits" + (" and dequantised to merge" * (library != "peft"))
    lines += [f"{'A LoRA adapter for' if library == 'peft' else 'Trained from'} {origin}.", ""]
    if run:
        config = stored_config(run)
        before, own = _evaluations(run, weights.resolve())
        data.pipeline_tag = "robotics" if config.is_robot else "text-generation"
        data.datasets = [s[3:] for s in _sources(config).values() if s.startswith("hf:")] or None
        if own and own["success_rate"] is not None and own.get("held_out", True):
            data.model_name, data.eval_results = lines[0][2:], _results(config, own, data)
        lines += ["## Scores", "", *_scores(before, own, library), ""]
        lines += ["## Data", "", *_table(("key", "source"), _sources(config)), ""]
        lines += ["## Settings", "", "The others are rolltree's defaults, or are not shown.", ""]
        lines += [*_table(("key", "value"), _settings(config)), ""]
    elif "\n- rolltree\n" in (earlier := _read(weights / "README.md")):
        lines.append(earlier[earlier.find("## Scores") : earlier.find(_USE)])
    lines += [_USE, "", "In this folder:", "", "```sh", _COMMANDS[library], "```"]
    write_text(folder / "README.md", "\n".join(["---", data.to_yaml(), "---", "", *lines, ""]))


def write_run_cards(run: Path) -> None:
    for folder in filter(Path.is_dir, (run / "model", run / "best")):
        is_adapter = (folder / "adapter_config.json").is_file()
        write_card(folder, folder, run, "peft" if is_adapter else "transformers")


def _base_of(name: str, depth: int = 0) -> str | None:
    """The hub id that a model goes back to, through any adapters, runs and exports on this disk."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots", name):
        return f"{cached[1]}/{cached[2]}"
    if not (path := Path(name)).exists():
        return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) else None
    earlier = _json(path / "adapter_config.json").get("base_model_name_or_path")
    if not earlier and is_run(path.parent):
        with suppress(InputError):
            earlier = stored_config(path.parent).model.name
    if not earlier and "\n- rolltree\n" in (card := _read(path / "README.md")):
        earlier = next(iter(re.findall(r"^base_model: (\S+)$", card, re.MULTILINE)), None)
    return _base_of(earlier, depth + 1) if earlier and depth < 16 else None


def _evaluations(run: Path, weights: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scores from before training, and those of these very weights, where there are any."""
    names = {"model": "after"}
    if best := _json(run / "summary.json").get("best"):
        names["best"] = f"step-{best['step']}" if best["step"] else "before"
    own = names.get(weights.name) or re.sub("^step-0+", "step-", weights.name)
    first, last = (_json(run / "evaluations" / name / "summary.json") for name in ("before", own))
    return first, last


def _scores(before: Mapping[str, Any], own: Mapping[str, Any], library: Library) -> Iterator[str]:
    if not own:
        yield "These weights were not evaluated."
        return
    tasks = "held-out tasks" if own.get("held_out", True) else "**tasks that it was trained on**"
    sampling = f"at temperature {t:g}" if (t := own.get("temperature")) else "greedily"
    restricted = ", among the legal actions only" * bool(own.get("legal_actions_only"))
    yield f"Measured by rolltree on {tasks}, {sampling}{restricted}."
    yield from ["Quantising or another server can change them."] * (library != "peft")
    yield from ("", "| model | success | 95% interval | mean reward | episodes | tasks |")
    yield "| --- " * 6 + "|"
    for name, whole in (("before training", before), ("this model", own)):
        parts = {f"{name}, on {_code(k)}": part for k, part in whole.get("mixture", {}).items()}
        for label, score in ({name: whole} | parts if whole else {}).items():
            cells = ["no score", "-", "-"]
            if score["success_rate"] is not None:
                ends = "{:.0%} to {:.0%}".format(*score["success_rate_ci"])
                cells = [f"{score['success_rate']:.1%}", ends, f"{score['mean_reward']:.3f}"]
            yield f"| {' | '.join([label, *cells, *coverage(score)])} |"


def _results(config: Config, score: Mapping[str, Any], data: ModelCardData) -> list[EvalResult]:
    sources = _sources(config)
    tasks = sources.get("env.eval_data") or sources.get("env.data") or "generated"
    episodes, covered = coverage(score)
    about: dict[str, Any] = {
        "task_type": str(data.pipeline_tag),
        "dataset_type": tasks.removeprefix("hf:"),
    }
    about["dataset_name"] = f"{tasks}, held out: {covered} tasks, {episodes}"
    return [
        EvalResult(**about, metric_type=name, metric_value=round(score[name], 4))
        for name in ("success_rate", "mean_reward")
    ]


def _sources(config: Config) -> dict[str, str]:
    stored = dict(flatten(config.as_stored()))
    wanted = re.compile(r"(mixture\.[^.]+\.)?env\.(name|data|eval_data)|train\.data")
    return {key: _public(value) for key, value in stored.items() if wanted.fullmatch(key)}


def _settings(config: Config) -> dict[str, str]:
    usual, known, found = dict(flatten(Config().as_stored())), known_keys(), {}
    for key, value in flatten(config.as_stored()):
        is_ours = (key in known and key.startswith(_TABLES)) or re.fullmatch(_WEIGHT, key)
        if key in _ALWAYS or (is_ours and value != usual.get(key) and key not in _ELSEWHERE):
            if isinstance(value, int | float):
                found[key] = json.dumps(value)
            elif key in _PATHS or re.fullmatch(r"[a-z_\d]{1,24}", str(value)):
                found[key] = _public(value)
    return found


def _public(value: Any) -> str:
    if not isinstance(value, str) or describes_object(value):
        return "given in Python"
    if "://" in value:
        return "a server"
    return value if re.fullmatch(r"hf:\w[\w.-]*/[\w.-]+", value) else PureWindowsPath(value).name


def _table(headings: tuple[str, str], rows: Mapping[str, str]) -> list[str]:
    cells = [f"| {_code(key)} | {_code(value)} |" for key, value in rows.items()]
    return [f"| {' | '.join(headings)} |", "| --- | --- |", *cells]


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def _read(path: Path) -> str:
    with suppress(OSError, ValueError):
        return path.read_text(encoding="utf-8")
    return ""


def _json(path: Path) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(_read(path)))
    return {}
