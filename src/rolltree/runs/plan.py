"""`rolltree plan`: the time and the memory of a run, before it starts."""

import math
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import psutil
import torch

from rolltree.algorithms import TrainingSample, sft_loss
from rolltree.algorithms.batch import Groups
from rolltree.config import Config
from rolltree.engines.local import LocalEngine
from rolltree.errors import RunError
from rolltree.models import families
from rolltree.models.config import SCRATCH, ModelConfig
from rolltree.models.hardware import OutOfMemory, choose_hardware, host_bytes
from rolltree.models.loading import load_outline
from rolltree.models.packed import fast_layers
from rolltree.progress import Progress
from rolltree.rollout.scores import scored
from rolltree.runs.footprint import Machine, advice, footprint
from rolltree.runs.opening import open_run
from rolltree.runs.phases import Phase, Rollouts
from rolltree.runs.run import Run
from rolltree.runs.snapshots import as_model

# Whole steps are played for about this long. Of a longer step, only a part is.
_TRIAL_SECONDS, _TRIAL_STEPS = 45, 3
_PART, _EVALUATED = 1 / 4, 12


def plan(config: Config, *, gpu_gb: float | None = None, progress: Progress) -> dict[str, Any]:
    """For this machine, from a short trial that leaves nothing behind. For a GPU of `gpu_gb`, or
    where the model would not load, from the model's shape, and without times.
    """
    found: dict[str, Any] = {"step_seconds": None, "total_seconds": None, "measured": False}
    machine, outline = Machine(host_bytes(), torch.float32, False), None
    if config.model.name != SCRATCH or gpu_gb:
        with as_model(config.model.name) as name:
            model = config.model.model_copy(update={"name": name})
            outline = load_outline(model)
            machine = (
                Machine(gpu_gb * 1e9, torch.bfloat16, True) if gpu_gb else _here(model, outline)
            )
            least, peak = footprint(
                outline, shaped := config.model_copy(update={"model": model}), machine
            )
            fits = least <= machine.memory
            found |= {"peak_memory_gb": (min(peak, machine.memory) if fits else least) / 1e9}
            found |= {"fits": fits, "advice": None if fits else advice(outline, shaped, machine)}
    if not gpu_gb and found.get("fits", True):
        try:
            found |= _trial(config, progress)
        except OutOfMemory as error:
            return found | {"fits": False, "advice": str(error), "memory_gb": machine.memory / 1e9}
        fits = found["peak_memory_gb"] * 1e9 <= machine.memory
        found |= {"fits": fits, "advice": None if fits else "Set a lower train.reuse_mb."}
    return found | {"memory_gb": machine.memory / 1e9}


def _here(model: ModelConfig, outline: Any) -> Machine:
    """With the dtype that LoRA would get, as the advice may be to use LoRA."""
    usual, architecture = ModelConfig(device=model.device), outline.config
    device, _, quickest = choose_hardware(
        usual, architecture.dtype, fits_float16=families.fits_float16(architecture)
    )
    is_gpu = device.type == "cuda"
    return Machine(torch.cuda.mem_get_info(device)[0] if is_gpu else host_bytes(), quickest, is_gpu)


def _trial(config: Config, progress: Progress) -> dict[str, Any]:
    quiet = config.model_copy(update={"train": config.train.model_copy(update={"report_to": []})})
    with (
        tempfile.TemporaryDirectory() as folder,
        open_run(quiet, Path(folder, "run"), progress=progress) as run,
    ):
        progress.begin("Trying the first steps")
        trial = _Trial(run)
        start = time.time() - psutil.Process().create_time()
        evaluations = trial.evaluation_seconds() * _evaluations(config, len(run.phases))
        steps = [trial.step_seconds(phase) for phase in run.phases]
        training = sum(s * len(phase.steps) for s, phase in zip(steps, run.phases, strict=True))
        return {
            "step_seconds": training / config.train.steps,
            "total_seconds": start + evaluations + training,
            "peak_memory_gb": trial.peak_bytes() / 1e9,
            "measured": True,
        }


def _evaluations(config: Config, phases: int) -> int:
    every = config.eval.every
    return phases + (math.ceil(config.train.steps / every) if every else 1)


class _Trial:
    """Times parts of a run, and scales them up. A forward pass has a fixed cost, which a larger
    batch does not repeat.
    """

    def __init__(self, run: Run) -> None:
        self._learner, self._config = run.learner, run.config
        self._policy = run.learner._policy
        self._engine: LocalEngine | None = getattr(run.learner._backend, "engine", None)
        self._fixed_seconds = self._unplayed_bytes = 0.0
        if self._engine and not self._config.is_robot:
            few, many = (self._pass_seconds(self._engine, rows) for rows in (8, 48))
            self._fixed_seconds = max(0, few - 8 * max(many - few, 0) / 40)

    def evaluation_seconds(self) -> float:
        if not (self._config.has_env and (episodes := self._learner.eval_size)):
            return 0
        played = min(episodes, max(_EVALUATED, self._config.eval.samples))
        since = self._clock()
        self._learner.score("model", played, None, lambda: None)
        return self._scaled_up(since, played, episodes)

    def step_seconds(self, phase: Phase) -> float:
        self._learner.reset(keep_reference=phase.algorithm.needs_reference())
        if self._policy.device.type == "cpu" and self._engine:
            if (estimate := self._from_a_part(phase)) > _TRIAL_SECONDS:
                return estimate
            self._unplayed_bytes = 0
        times: list[float] = []
        for step in phase.steps[:_TRIAL_STEPS]:
            started = time.perf_counter()
            groups, metrics = phase.source.groups(phase.source.tasks(step), step)
            if metrics["errors"] and not groups:
                raise RunError(f"every episode of step {step} failed: {metrics['first_error']}")
            if groups:
                batch, _ = self._learner.make_batch(groups, phase.algorithm)
                for _ in range(self._config.train.updates_per_batch):
                    self._learner.forward_backward(batch, phase.algorithm.compute_loss)
                    self._learner.optim_step(phase.learning_rate(step))
            times.append(time.perf_counter() - started)
            if sum(times) + times[-1] > _TRIAL_SECONDS:
                break
        return fmean(times)

    def peak_bytes(self) -> float:
        if (device := self._policy.device).type == "cuda":
            return torch.cuda.max_memory_allocated(device)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + self._unplayed_bytes

    def _from_a_part(self, phase: Phase) -> float:
        """The part is of a step past the last, so the first ones find nothing of it cached."""
        learner, source, step = self._learner, phase.source, phase.steps[-1] + 1
        tasks = source.tasks(step)
        part = tasks[: math.ceil(len(tasks) * _PART)]
        scale, since = len(tasks) / len(part), self._clock()
        groups: Groups
        if isinstance(source, Rollouts):
            groups = scored(learner.rollout(part, step=step, policy=source.policy))
        else:
            groups = source.groups(part, step)[0]
        episodes = [episode for group in groups for episode in group if episode.trained_tokens]
        if not episodes:
            return 0
        seconds, started = (
            self._scaled_up(since, len(episodes), scale * len(episodes)),
            time.perf_counter(),
        )
        batch, _ = learner.make_batch(groups, phase.algorithm)
        loss, share = phase.algorithm.compute_loss, 1.0
        if phase.algorithm.source == "rollouts":
            # Groups without variance are skipped, and so few groups say little of their share.
            useful = {s.episode.group_id for s in batch if np.any(s.weight)}
            share = (len(useful) + 1) / (len(groups) + 2)
            batch, loss = [TrainingSample(episode) for episode in episodes], sft_loss
        for _ in range(self._config.train.updates_per_batch):
            learner.forward_backward(batch, loss)
            fast = fast_layers(self._policy)
            unplayed = fast.kept_bytes(scale) - fast.kept_bytes(1)
            self._unplayed_bytes = max(self._unplayed_bytes, unplayed)
            learner.optim_step(0)
        return seconds + (time.perf_counter() - started) * scale * share

    def _pass_seconds(self, engine: LocalEngine, rows: int) -> float:
        seconds, passes = engine.seconds["decode"], engine.passes["decode"]
        # So hot that the rows differ from their first token on, and share nothing.
        self._learner.sample(
            ["Hi"],
            rows,
            temperature=100,
            max_new_tokens=max(4, self._config.rollout.min_new_tokens),
        )
        return (engine.seconds["decode"] - seconds) / max(engine.passes["decode"] - passes, 1)

    def _clock(self) -> np.ndarray:
        """The time, that in forward passes, and the passes."""
        engine = self._engine
        spent = (sum(engine.seconds.values()), engine.passes.total()) if engine else (0, 0)
        return np.array([time.perf_counter(), *spent])

    def _scaled_up(self, since: np.ndarray, played: int, episodes: float) -> float:
        """Episodes wait for their tools at the same time, as far as they may run at once."""
        seconds, computing, passes = self._clock() - since
        at_once = self._config.rollout.max_concurrent
        waves = math.ceil(episodes / at_once) / math.ceil(played / at_once)
        by_token = max(computing - self._fixed_seconds * passes, 0)
        return float((seconds - by_token) * waves + by_token * episodes / played)
