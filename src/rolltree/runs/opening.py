"""Opening a run: the checks, its folder, the model, and the step to go on from."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from rolltree._util.interrupts import deferred_interrupts
from rolltree.config import Config
from rolltree.errors import RunError
from rolltree.learner import Learner
from rolltree.progress import Progress
from rolltree.rollout.tasks import TaskPlan, plan_of_version_1, plan_training
from rolltree.rollout.trained_tasks import read_trained_tasks, write_trained_tasks
from rolltree.runs.examples import Examples, open_examples, without_held_out
from rolltree.runs.folder import RunFolder, claim_folder
from rolltree.runs.health import HealthCheck
from rolltree.runs.phases import build_phases
from rolltree.runs.preflight import check_alike, check_examples, check_tasks, check_trainable
from rolltree.runs.resuming import changed_inputs, code_fingerprints, step_to_resume_from
from rolltree.runs.run import Run
from rolltree.runs.snapshots import as_model
from rolltree.runs.tracking import tracking
from rolltree.training.ranks import Ranks, joined

log = logging.getLogger(__name__)


@contextmanager
def open_run(
    config: Config, out: str | Path | None, resume: bool = False, progress: Progress | None = None
) -> Iterator[Run]:
    """However the block ends, the last complete step has a checkpoint."""
    with joined() as ranks, ExitStack() as stack:
        progress = progress if progress and ranks.is_main else Progress()
        run = _start(config, out, resume, progress, ranks, stack)
        try:
            with deferred_interrupts():
                yield run
        except BaseException as stop:
            try:
                run.save()
            except RunError as error:
                log.warning(f"Step {run.done} has no checkpoint: {error}")
            if isinstance(stop, KeyboardInterrupt):
                advice = f"Go on with: {run.folder.resume_command}"
                raise RunError(f"stopped after step {run.done}. {advice}") from None
            raise


def _start(
    config: Config,
    out: str | Path | None,
    resume: bool,
    progress: Progress,
    ranks: Ranks,
    stack: ExitStack,
) -> Run:
    with ranks.propagate_errors():
        check_trainable(config, out, resume)
        examples = open_examples(config.train, config.seed) if config.train.data else None
    folder = claim_folder(ranks, stack, out, "train", resume=resume)
    done = ranks.on_rank_zero(partial(step_to_resume_from, folder, config))
    record = ranks.on_rank_zero(folder.record)
    split_version = record.get("split_version", record["format_version"])
    with ranks.propagate_errors():
        data = {"train.data": examples.fingerprint} if examples else {}
        examples, plan = _tasks(config, examples, split_version)
        progress.begin(f"Loading {config.model.name}")
        model = config.model.model_copy(
            update={"name": stack.enter_context(as_model(config.model.name))}
        )
    if (hook := config.model_hook) and not examples:
        # Rank 0 goes first, and leaves the model to start from in the folder.
        for its_turn in (ranks.is_main, not ranks.is_main):
            with ranks.propagate_errors():
                if its_turn:
                    model, examples = hook.prepare_model(config, model, folder.path, progress)
    learner = stack.enter_context(Learner(config, folder=folder.path, model=model, plan=plan))
    with ranks.propagate_errors():
        from rolltree.models.fingerprint import weights_fingerprint

        models = {"model.name": model.name, "train.teacher_model": learner.algorithm.teacher()}
        data |= plan.fingerprints | {k: weights_fingerprint(n) for k, n in models.items() if n}
        code = code_fingerprints(config)
    check_alike(ranks, {str(folder.checkpoint(done)): folder.checkpoint(done).exists(), **data})
    changed = ranks.on_rank_zero(partial(changed_inputs, folder, data, code, done))
    if finished := ranks.on_rank_zero(partial(folder.finished, config)):
        log.info(
            f"{folder.path} is finished, so there is nothing to do. To go on, raise "
            f"train.{'patience' if 'out_of_patience' in finished else 'steps'}."
        )
    phases = [] if finished else build_phases(learner, examples, folder.episodes, ranks)
    if not finished:
        with ranks.propagate_errors():
            check_examples(phases * bool(config.train.data), done, progress)
        ranks.on_rank_zero(partial(_go_back, folder, config, plan, done, changed))
        record = {"data": data, "code": code, "split_version": split_version}
        ranks.on_rank_zero(partial(folder.begin, "train", config, **record))
    with ranks.propagate_errors():
        reports = ranks.is_main and not finished
        report = stack.enter_context(tracking(config, folder.path, done, reports))
        health = HealthCheck(folder.logged() if ranks.is_main else ())
    return Run(config, folder, ranks, learner, phases, progress, report, health, done, finished)


def _tasks(
    config: Config, examples: Examples | None, split_version: int
) -> tuple[Examples | None, TaskPlan]:
    if split_version == 1:
        return examples, plan_of_version_1(config)
    plan = plan_training(config, read_trained_tasks(config.model.name))
    check_tasks(config, plan)
    return without_held_out(examples, plan) if examples else (None, plan)


def _go_back(
    folder: RunFolder, config: Config, plan: TaskPlan, done: int, changed: list[str]
) -> None:
    folder.rewind(done, config.train.keep_checkpoints)
    write_trained_tasks(folder.path, plan.trained)
    before = folder.evaluation("before").summary() or {}
    if before.get("legal_actions_only", config.eval_is_constrained) != config.eval_is_constrained:
        changed = [*changed, "the constraint in evaluation"]
    if changed:
        log.warning(
            f"Changed since step {done}: {', '.join(changed)}. Earlier scores no longer compare, "
            "so they are set aside, and the model that the run began with is evaluated again."
        )
        folder.set_scores_aside()
