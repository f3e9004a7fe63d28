"""`rolltree train`."""

import asyncio
import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolltree.envs.usercode import run_to_end
from rolltree.errors import InputError
from rolltree.recipes.ahead import Ahead
from rolltree.recipes.assembly import (
    TaskSplit,
    claim_folder,
    other_actor,
    prepare_stage,
)
from rolltree.recipes.config import Config
from rolltree.recipes.offline import open_examples
from rolltree.recipes.progress import Progress
from rolltree.recipes.tracking import check_installed, tracking
from rolltree.training.ranks import Ranks, joined

if TYPE_CHECKING:
    from rolltree.recipes.run import Run
    from rolltree.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)


def train(
    config: Config,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Train into the new folder `out`, or go on with the run in it. Returns the summary."""
    with open_run(config, out, resume=resume, progress=progress) as (run, checkpoint):
        return run_to_end(_until_signalled(run, checkpoint))


@contextmanager
def open_run(
    config: Config,
    out: str | Path | None,
    *,
    resume: bool = False,
    progress: Progress | None = None,
) -> Iterator[tuple["Run", "Checkpoint | None"]]:
    with joined() as ranks, ExitStack() as stack:
        progress = progress if progress and ranks.leads else Progress()
        train = config.train
        with ranks.together():
            _check(config, out, resume)
            plays = config.env.name or not train.data or train.sft_steps
            build_stage = prepare_stage(config) if plays else None
            actors = {name: other_actor(config, name) for name in _others(config)}
            tasks = TaskSplit.load(config, hold_out=config.eval.episodes > 0)
            examples = open_examples(train, config.seed) if train.data else None
        read = {"env.data": tasks.training, "env.eval_data": tasks.evaluation}
        prints = {key: v.fingerprint for key, v in {**read, "train.data": examples}.items() if v}

        folder = claim_folder(ranks, stack, out, "train", resume=resume)
        with ranks.together():
            # Stored before anything else, so that a run killed while it loads can be resumed.
            if ranks.leads and folder.blank:
                folder.begin("train", config, prints)
            elif ranks.leads:
                folder.check_same(config, prints)
        progress.begin(f"Loading {config.model.name}")
        from rolltree.models.loading import load_policy
        from rolltree.recipes.run import Run
        from rolltree.recipes.samplers import open_sampler, refuse_what_vllm_cannot
        from rolltree.training.checkpoints import Checkpoint, keep_last
        from rolltree.training.layout import Layout

        with ranks.together():
            if config.vllm.urls:
                refuse_what_vllm_cannot(config, training=True)
            checkpoint = Checkpoint.latest(folder.checkpoints)
            if (done := checkpoint.step if checkpoint else 0) > train.steps:
                raise InputError(f"train.steps: {folder.path} is at step {done} already.")
        _check_alike(ranks, {str(folder.checkpoints): done, **prints})
        model = config.model
        if config.is_robot and not examples:
            from rolltree.recipes.robot.preparation import prepare_robot

            # Rank 0 goes first, and leaves the model to start from in the folder.
            for its_turn in (ranks.leads, not ranks.leads):
                with ranks.together():
                    if its_turn:
                        model, examples = prepare_robot(config, folder.path, progress)
        with ranks.together():
            policy = load_policy(model, seed=config.seed)
            stage = build_stage(policy.chat, policy.max_tokens) if build_stage else None

        def begin() -> None:
            folder.rewind(done)
            keep_last(folder.checkpoints, train.keep_checkpoints)
            folder.begin("train", config, prints)

        ranks.lead(begin)
        if tasks.training:
            tasks.training.check_in_background()
        layout = Layout(policy, ranks, train.parallel)
        sampler = stack.enter_context(open_sampler(config, policy, layout, folder.path))
        ahead = stack.enter_context(closing(Ahead())) if config.vllm.ahead else None
        with ranks.together():
            report = stack.enter_context(tracking(config, folder.path, done, ranks.leads))
        parts = (policy, layout, sampler, ahead, stage, actors, tasks, examples, progress, report)
        yield Run(config, folder, *parts), checkpoint


def _taught(config: Config) -> bool:
    train = config.train
    return train.sft_steps > 0 or (train.algorithm == "sft" and not train.data)


def _others(config: Config) -> set[str]:
    baselines = config.eval.baselines if config.eval.episodes else ()
    return {*baselines, *([config.train.teacher] if _taught(config) else [])}


def _check_alike(ranks: Ranks, seen: dict[str, Any]) -> None:
    first, *others = ranks.gather(seen)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise InputError(
                f"{differing[0]} is not the same for ranks 0 and {rank}. Every node needs the "
                "same data, and to resume, the same run folder."
            )


def _check(config: Config, out: str | Path | None, resume: bool) -> None:
    train, rollout = config.train, config.rollout
    grpo = train.algorithm == "grpo"
    faults = {
        "--resume needs the run's folder as --out.": resume and out is None,
        "rollout.temperature: at 0 a group's episodes are all alike, and GRPO learns nothing.": (
            grpo and rollout.temperature == 0
        ),
        "rollout.group_size: GRPO compares episodes, and needs at least 2.": (
            grpo and rollout.group_size < 2
        ),
        "train.data is for SFT and DPO. GRPO reads its tasks from env.data.": grpo and train.data,
        "train.data: DPO needs a run folder, or a file of pairs.": (
            train.algorithm == "dpo" and not train.data
        ),
        "train.min_reward is for SFT.": train.algorithm == "dpo" and train.min_reward is not None,
        "train.teacher: an endpoint's episodes are not token-exact, so only SFT can train on them. "
        "Set train.sft_steps, or train.algorithm=sft without train.data.": (
            train.teacher == "endpoint" and not _taught(config)
        ),
        "train.teacher: a robot learns from its scripted policy.": (
            train.teacher == "endpoint" and config.is_robot
        ),
        "vllm.ahead: sampling runs ahead only on vLLM servers. Set vllm.urls.": (
            config.vllm.ahead and not config.vllm.urls
        ),
    }
    if train.sft_steps >= train.steps and train.algorithm != "sft":
        log.warning(
            f"All {train.steps} steps are the warm-up, as train.sft_steps is {train.sft_steps}. "
            f"Lower it to reach {train.algorithm.upper()}."
        )
    for message, found in faults.items():
        if found:
            raise InputError(message)
    check_installed(config)


async def _until_signalled(run: "Run", checkpoint: "Checkpoint | None") -> dict[str, Any]:
    """asyncio turns Ctrl-C into a cancellation. This does the same for SIGTERM."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    on_main = threading.current_thread() is threading.main_thread()
    if on_main:
        earlier = signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        return await run.train(checkpoint)
    finally:
        if on_main:
            signal.signal(signal.SIGTERM, earlier)
