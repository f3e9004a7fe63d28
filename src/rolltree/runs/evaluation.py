"""`rolltree eval`."""

import math
import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rolltree._util.interrupts import deferred_interrupts
from rolltree._util.outputs import is_run
from rolltree._util.settings import changed, flatten
from rolltree.config import Config, load_config
from rolltree.config.loading import RECIPES
from rolltree.engines.chat_api import api_client
from rolltree.engines.config import EndpointConfig
from rolltree.envs.registry import environment_class
from rolltree.errors import InputError
from rolltree.evaluator import Evaluator
from rolltree.progress import Progress
from rolltree.rollout.endpoint import EndpointSampler
from rolltree.rollout.runner import RolloutSetup
from rolltree.rollout.setup import PolicyName
from rolltree.rollout.tasks import TaskPlan, plan_evaluation
from rolltree.rollout.trained_tasks import read_trained_tasks
from rolltree.runs.breakdown import breakdown, check_column
from rolltree.runs.folder import RunFolder, claim_folder
from rolltree.runs.pairing import PART, read_tasks
from rolltree.runs.preflight import check_held_out
from rolltree.runs.snapshots import as_model
from rolltree.serving import TOKEN_VARIABLE
from rolltree.serving.client import ServerError
from rolltree.training.ranks import joined

_ROWS_SEARCHED = 200


def evaluate(
    config: Config,
    out: str | Path | None = None,
    *,
    episodes: int | None = None,
    policy: PolicyName = "model",
    url: str | None = None,
    model: str | None = None,
    by: str | None = None,
    video: str | Path | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Play episodes, store them in the new folder `out`, and return their metrics.

    Without `episodes`, a file of tasks is run once through, but for those that the model,
    or the run whose config this is, was trained on. With `url`, the `model` of that
    OpenAI-compatible server plays. `by` is a column of the tasks, for whose values the scores
    are given too. `video` is a new file for a film of a robot's first episode.
    """
    if url is None and model is not None:
        raise InputError("--model names a model at --url. For a folder, use --set model.name.")
    if url is not None and policy not in ("model", "endpoint"):
        raise InputError(f"give --url or --policy {policy}, and not both.")
    policy = policy if url is None else "endpoint"
    with joined() as ranks, ExitStack() as stack:
        progress = progress if progress and ranks.is_main else Progress()
        with ranks.propagate_errors():
            if not config.mixture:
                environment_class(config.env)
            if video:
                _check_can_film(config, Path(video))
            is_own_model = policy == "model" or url is not None
            trainings = (config.stored_in, config.model.name if is_own_model else None)
            plan = plan_evaluation(config, np.union1d(*map(read_trained_tasks, trainings)))
            if episodes is None:
                every = plan.held_out_rows * config.eval.samples
                episodes = int(every) if every < math.inf else config.eval.episodes
            if episodes < 1:
                raise InputError("there are no episodes to play. Give --episodes, of at least 1.")
            check_held_out(plan, config, episodes)
            if by is not None:
                _check_has_column(plan, by)
            server = None if url is None else _server_at(url, model, config.endpoint)
            sampler = EndpointSampler(server, config.eval.temperature) if server else None
        folder = claim_folder(ranks, stack, out, "eval")
        progress.begin(f"Loading {config.model.name}")
        with ranks.propagate_errors():
            name = stack.enter_context(as_model(config.model.name))
        loaded = config.model.model_copy(update={"name": name})
        evaluator = Evaluator(config, loaded, plan, folder.path, [policy], server=sampler)
        stack.enter_context(evaluator)
        data = {"env.data": plan.fingerprints["env.eval_data"]}
        record: dict[str, Any] = {"data": data, "policy": policy}
        record |= {"server": {"url": server.url, "model": server.model}} if server else {}
        ranks.on_rank_zero(partial(folder.begin, "eval", config, **record))
        progress.begin("Evaluating", episodes)
        with deferred_interrupts():
            metrics = evaluator.score(policy, episodes, folder.episodes, progress.advance)
        ranks.on_rank_zero(partial(folder.write_json, "summary.json", metrics))
        if video and evaluator.setup:
            progress.begin("Filming")
            ranks.on_rank_zero(partial(_film, evaluator.setup, folder, Path(video)))
        if by is not None:
            metrics["by"] = ranks.on_rank_zero(lambda: breakdown(by, *read_tasks(folder.path)))
        return metrics


def load_evaluated(source: str, overrides: Iterable[str]) -> tuple[Config, RunFolder | None]:
    """A config, or that of a run with its model, its `best/` or a checkpoint. Also the run."""
    path = Path(source).expanduser()
    if source in RECIPES or not path.is_dir():
        return load_config(source, overrides), None
    if not (run := next(filter(is_run, [path, *path.resolve().parents[:2]]), None)):
        raise InputError(f"{source}: is no run. Give a config, with --set model.name={source}")
    is_training = RunFolder(run).record()["command"] == "train"
    weights = run / "model" if path == run else path
    if is_training and not weights.is_dir():
        raise InputError(f"{source}: the run has no final model. Name one of its checkpoints/.")
    own = [f"model.name={weights}"] if is_training else []
    return load_config(run / "config.toml", [*own, *overrides]), RunFolder(run)


def _server_at(url: str, model: str | None, endpoint: EndpointConfig) -> EndpointConfig:
    """`[endpoint]` may be a judge's, so its key and its options do not go to this server."""
    limits = endpoint.model_dump(include={"max_concurrent", "request_seconds", "retry_seconds"})
    key = TOKEN_VARIABLE if os.environ.get(TOKEN_VARIABLE) else None
    server = changed(EndpointConfig, url=url, model=model, key_variable=key, **limits)
    if model is not None:
        return server
    try:
        listed = api_client(str(server.url), "--url", server).request_once("GET", "/models")
        names = [str(entry["id"]) for entry in listed["data"] or ()]
    except (ServerError, LookupError, TypeError) as error:
        cause = error if isinstance(error, ServerError) else f"{server.url} lists no models."
        raise InputError(f"{cause} Give the URL with its /v1, and the name as --model.") from error
    if len(names) != 1:
        raise InputError(f"{server.url} has {', '.join(names[:20]) or 'no model'}. Give --model.")
    return changed(server, model=names[0])


def _check_has_column(plan: TaskPlan, column: str) -> None:
    """The columns of generated tasks are not known until they have been played."""
    known = {PART} if any(plan.parts) else set()
    for part in plan.parts.values():
        if part.held_out is None:
            return
        for task in islice(part.held_out, _ROWS_SEARCHED):
            if column in (known := known | dict(flatten(task.columns)).keys()):
                return
    check_column(column, known)


def _film(setup: RolloutSetup, folder: RunFolder, path: Path) -> None:
    episode = next(iter(folder.episodes))
    robot: Any = setup.mixture.get(episode.environment, setup).factory()
    robot.film(episode, path)


def _check_can_film(config: Config, path: Path) -> None:
    from rolltree.datasets.video import codec_for

    if not config.is_robot:
        raise InputError("--video is for the robot environment.")
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten.")
    codec_for(path)
