"""`rolltree eval`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rolltree.datasets import Tasks
from rolltree.envs.usercode import run_to_end
from rolltree.errors import InputError
from rolltree.recipes.assembly import (
    TaskSplit,
    claim_folder,
    model_actor,
    other_actor,
    prepare_stage,
)
from rolltree.recipes.config import Config
from rolltree.recipes.folder import RunFolder
from rolltree.recipes.playing import Groups, play_share, pooled
from rolltree.recipes.progress import Progress
from rolltree.recipes.robot.film import check_can_film, film
from rolltree.rollout.actors import Actor, ModelActor
from rolltree.rollout.endpoint import EndpointActor
from rolltree.rollout.loop import Stage
from rolltree.rollout.schedule import evaluation_jobs
from rolltree.rollout.scores import evaluation, without_tokens
from rolltree.training.ranks import Ranks, joined

if TYPE_CHECKING:
    from rolltree.models.policy import Policy

_EPISODES_A_FILE = 1024


def evaluate(
    config: Config,
    out: str | Path | None = None,
    *,
    episodes: int | None = None,
    policy: Literal["model", "random", "scripted", "endpoint"] = "model",
    video: str | Path | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Play episodes, store them in the new folder `out`, and return their figures.

    Without `episodes`, a file of tasks is run once through. `video` is a new file for a film of a
    robot's first episode.
    """
    with joined() as ranks, ExitStack() as stack:
        progress = progress if progress and ranks.leads else Progress()
        with ranks.together():
            if video:
                check_can_film(config, Path(video))
            build_stage = prepare_stage(config)
            tasks = TaskSplit.load(config, hold_out=False).evaluation
            if episodes is None:
                episodes = len(tasks) * config.eval.samples if tasks else config.eval.episodes
            if episodes < 1:
                raise InputError("there are no episodes to play. Give --episodes, of at least 1.")
            actor = None if policy == "model" else other_actor(config, policy)
        folder = claim_folder(ranks, stack, out, "eval")
        progress.begin(f"Loading {config.model.name}")
        from rolltree.models.loading import load_chat, model_limit

        if actor is None:
            actor, model = stack.enter_context(_own_model(config, ranks, folder.path))
            stage = build_stage(model.chat, model.max_tokens)
        else:
            with ranks.together():
                stage = build_stage(load_chat(config.model), model_limit(config.model))
        data = {"env.data": tasks.fingerprint} if tasks else {}
        ranks.lead(partial(folder.begin, "eval", config, data))
        if tasks:
            tasks[:episodes].check_in_background()
        progress.begin("Evaluating", episodes)
        measuring = measure(config, stage, actor, tasks, episodes, folder, progress, ranks)
        figures = run_to_end(measuring)
        if video:
            progress.begin("Filming")
            ranks.lead(lambda: film(stage.factory, next(iter(folder.episodes)), Path(video)))
        return figures


async def measure(
    config: Config,
    stage: Stage,
    actor: Actor,
    tasks: Tasks | None,
    episodes: int,
    folder: RunFolder,
    progress: Progress,
    ranks: Ranks,
) -> dict[str, Any]:
    jobs = evaluation_jobs(tasks, config.seed, episodes, config.eval.samples)
    groups: Groups = []
    size = max(1, _EPISODES_A_FILE // jobs[0].size)
    for part, start in enumerate(range(0, len(jobs), size)):
        these = jobs[start : start + size]
        played = await pooled(ranks, play_share(ranks, stage, actor, these, progress.advance))
        stored = [episode for group in played for episode in group]
        for _ in range(len(stored) - sum(job.size for job in ranks.share(these))):
            progress.advance()
        ranks.lead(partial(folder.episodes.append, stored, part))
        groups += [[without_tokens(episode) for episode in group] for group in played]
    figures = evaluation(groups)
    exact = not isinstance(actor, EndpointActor)
    samples = isinstance(actor, ModelActor | EndpointActor)
    figures["temperature"] = config.eval.temperature if samples else None
    figures["legal_actions_only"] = config.rollout.legal_actions_only and exact
    figures["token_exact"] = exact
    ranks.lead(partial(folder.write_json, "summary.json", figures))
    return figures


@contextmanager
def _own_model(config: Config, ranks: Ranks, folder: Path) -> Iterator[tuple[Actor, "Policy"]]:
    from rolltree.models.loading import load_policy
    from rolltree.recipes.samplers import open_sampler, refuse_what_vllm_cannot
    from rolltree.training.layout import Layout

    with ranks.together():
        if config.vllm.urls:
            refuse_what_vllm_cannot(config, training=False)
        # For vLLM an adapter has to stay apart from its base, as it does in training.
        policy = load_policy(config.model, training=bool(config.vllm.urls))
    with (
        open_sampler(config, policy, Layout(policy, ranks), folder) as sampler,
        sampler.current() as engine,
    ):
        yield model_actor(config, engine, config.eval.temperature), policy
