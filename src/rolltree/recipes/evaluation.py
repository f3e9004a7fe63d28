"""`rolltree eval`."""

from pathlib import Path
from typing import Any, Literal

from rolltree.datasets import Tasks
from rolltree.episodes.record import Episode
from rolltree.errors import InputError
from rolltree.recipes.assembly import (
    BASELINES,
    TaskSplit,
    local_engine,
    model_actor,
    prepare_stage,
    run_to_end,
)
from rolltree.recipes.config import Config
from rolltree.recipes.folder import RunFolder
from rolltree.recipes.progress import Progress
from rolltree.rollout.actors import Actor, ModelActor
from rolltree.rollout.loop import Stage, collect
from rolltree.rollout.schedule import evaluation_jobs
from rolltree.rollout.scores import evaluation, without_tokens

_EPISODES_A_FILE = 1024


def evaluate(
    config: Config,
    out: str | Path | None = None,
    *,
    episodes: int | None = None,
    policy: Literal["model", "random", "scripted"] = "model",
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Play episodes, store them in the new folder `out`, and return their figures.

    Without `episodes`, a file of tasks is run once through.
    """
    progress = progress or Progress()
    if policy != "model" and policy not in BASELINES:
        raise InputError(f"the policy is model, random or scripted, not {policy!r}.")
    build_stage = prepare_stage(config)
    tasks = TaskSplit.load(config, hold_out=False).evaluation
    if episodes is None:
        episodes = len(tasks) * config.eval.samples if tasks else config.eval.episodes
    if episodes < 1:
        raise InputError("there are no episodes to play. Give --episodes, of at least 1.")
    folder = RunFolder.named(out, "eval")
    with folder.claimed():
        progress.begin(f"Loading {config.model.name}")
        from rolltree.models.loading import load_chat, load_policy, model_limit

        if policy == "model":
            model = load_policy(config.model, training=False)
            stage = build_stage(model.chat, model.max_tokens)
            actor = model_actor(config, local_engine(config, model), config.eval.temperature)
        else:
            stage = build_stage(load_chat(config.model), model_limit(config.model))
            actor = BASELINES[policy]
        folder.begin("eval", config, {"env.data": tasks.fingerprint} if tasks else {})
        if tasks:
            tasks[:episodes].check_in_background()
        progress.begin("Evaluating", episodes)
        return run_to_end(measure(config, stage, actor, tasks, episodes, folder, progress))


async def measure(
    config: Config,
    stage: Stage,
    actor: Actor,
    tasks: Tasks | None,
    episodes: int,
    folder: RunFolder,
    progress: Progress,
) -> dict[str, Any]:
    jobs = evaluation_jobs(tasks, config.seed, episodes, config.eval.samples)
    groups: list[list[Episode]] = []
    size = max(1, _EPISODES_A_FILE // jobs[0].size)
    for part, start in enumerate(range(0, len(jobs), size)):
        played = await collect(stage, actor, jobs[start : start + size], progress.advance)
        folder.episodes.append([episode for group in played for episode in group], part)
        groups += [[without_tokens(episode) for episode in group] for group in played]
    figures = evaluation(groups)
    figures["temperature"] = actor.temperature if isinstance(actor, ModelActor) else None
    figures["legal_actions_only"] = config.rollout.legal_actions_only
    folder.write_json("summary.json", figures)
    return figures
