"""The training loop. Under torchrun, every rank runs it."""

from pathlib import Path
from statistics import fmean
from typing import Any

from rolltree.config import Config
from rolltree.progress import Progress
from rolltree.runs.opening import open_run
from rolltree.runs.resuming import as_it_began


def train(
    config: Config,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Train into the new folder `out`, or go on with the run in it. Returns the summary."""
    if resume and out is not None:
        config = as_it_began(config, Path(out))
    with open_run(config, out, resume, progress) as run:
        learner = run.learner
        for name in ("before", *config.eval.baselines):
            run.evaluate(name)
        for step, phase in run.remaining_steps():
            tasks = phase.source.tasks(step)
            groups, metrics = phase.source.groups(tasks, step)
            if groups:
                run.begin_update()
                batch, batch_metrics = learner.make_batch(groups, phase.algorithm)
                updates = []
                for _ in range(config.train.updates_per_batch):
                    update = learner.forward_backward(batch, phase.algorithm.compute_loss)
                    updates.append(update | learner.optim_step(phase.learning_rate(step)))
                metrics = _over_updates(updates) | batch_metrics | metrics
                run.store_advantages(step, batch)
            run.log(step, phase, groups, metrics)
            run.evaluate_and_save_if_due(step, phase)
        return run.finish()


def _over_updates(updates: list[dict[str, Any]]) -> dict[str, Any]:
    """The first update's metrics, with means over all for those that measure the weights' move."""
    moved = (key for key in ("clip_fraction", "approx_kl") if key in updates[0])
    return updates[0] | {key: fmean(update[key] for update in updates) for key in moved}
