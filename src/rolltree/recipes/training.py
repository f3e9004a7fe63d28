"""`rolltree train`."""

import asyncio
import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolltree.errors import InputError, RunError
from rolltree.recipes.assembly import TaskSplit, prepare_stage, run_to_end
from rolltree.recipes.config import Config
from rolltree.recipes.folder import RunFolder
from rolltree.recipes.offline import open_examples
from rolltree.recipes.progress import Progress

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
    progress = progress or Progress()
    _check(config, out, resume)
    plays = config.env.name or not config.train.data or config.train.sft_steps
    build_stage = prepare_stage(config) if plays else None
    tasks = TaskSplit.load(config, hold_out=config.eval.episodes > 0)
    examples = open_examples(config.train, config.seed) if config.train.data else None
    read = {"env.data": tasks.training, "env.eval_data": tasks.evaluation, "train.data": examples}
    fingerprints = {key: data.fingerprint for key, data in read.items() if data}

    folder = RunFolder.named(out, "train")
    with folder.claimed(resume=resume):
        if resume:
            folder.check_same(config, fingerprints)
        progress.begin(f"Loading {config.model.name}")
        from rolltree.models.loading import load_policy
        from rolltree.recipes.run import Run
        from rolltree.training.checkpoints import Checkpoint

        checkpoint = Checkpoint.latest(folder.checkpoints)
        if checkpoint and checkpoint.step > config.train.steps:
            raise InputError(f"train.steps: {folder.path} is at step {checkpoint.step} already.")
        model = config.model
        if config.is_robot and not examples:
            from rolltree.recipes.robot.preparation import prepare_robot

            model, examples = prepare_robot(config, folder.path, progress)
        policy = load_policy(model, seed=config.seed)
        stage = build_stage(policy.chat, policy.max_tokens) if build_stage else None
        folder.rewind(checkpoint.step if checkpoint else 0)
        folder.begin("train", config, fingerprints)
        if tasks.training:
            tasks.training.check_in_background()
        yield Run(config, folder, policy, stage, tasks, examples, progress), checkpoint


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
    }
    if train.sft_steps >= train.steps and train.algorithm != "sft":
        log.warning(
            f"All {train.steps} steps are the warm-up, as train.sft_steps is {train.sft_steps}. "
            f"Lower it to reach {train.algorithm.upper()}."
        )
    for message, found in faults.items():
        if found:
            raise InputError(message)


async def _until_signalled(run: "Run", checkpoint: "Checkpoint | None") -> dict[str, Any]:
    """asyncio turns Ctrl-C into a cancellation. This does the same for SIGTERM."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    on_main = threading.current_thread() is threading.main_thread()
    if on_main:
        earlier = signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        return await run.train(checkpoint)
    except asyncio.CancelledError:
        raise RunError(f"stopped. Go on with --out {run.folder.path} --resume") from None
    finally:
        if on_main:
            signal.signal(signal.SIGTERM, earlier)
