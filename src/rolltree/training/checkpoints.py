"""Weights and optimizer state, saved whole or not at all.

Tasks and random streams follow from the seed and the step, so the step is all their state.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rolltree.errors import InputError, RunError, describe
from rolltree.files import atomic
from rolltree.training.trainer import Trainer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    weights_version: int

    @classmethod
    def latest(cls, folder: Path) -> "Checkpoint | None":
        if not (found := _list(folder)):
            return None
        try:
            state = json.loads((found[-1] / "state.json").read_text(encoding="utf-8"))
            if state["format_version"] > FORMAT_VERSION:
                raise InputError("its format is newer than this release. Upgrade rolltree.")
            return cls(found[-1], state["step"], state["weights_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{found[-1]}: cannot read it: {describe(error)}") from error

    @torch.no_grad()
    def restore(self, trainer: Trainer) -> None:
        try:
            tensors = load_file(self.folder / "tensors.safetensors")
            state: dict[int, dict[str, torch.Tensor]] = {}
            for index, (name, weight) in enumerate(trainer.weights.items()):
                weight.copy_(tensors[f"weights/{name}"])
                if trainer.reference:
                    trainer.reference[name].copy_(tensors[f"reference/{name}"])
                if f"step/{name}" in tensors:
                    state[index] = {k: tensors[f"{k}/{name}"] for k in _OPTIMIZER_STATE}
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(f"{self.folder}: cannot load it: {describe(error)}") from error
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})
        trainer.policy.weights_changed()
        trainer.policy.version = self.weights_version


_OPTIMIZER_STATE = ("step", "exp_avg", "exp_avg_sq")


def save_checkpoint(folder: Path, trainer: Trainer, step: int, keep: int) -> None:
    tensors = {f"reference/{name}": value for name, value in trainer.reference.items()}
    for name, weight in trainer.weights.items():
        tensors[f"weights/{name}"] = weight.detach().contiguous()
        tensors |= {f"{k}/{name}": v for k, v in trainer.optimizer.state.get(weight, {}).items()}
    version = trainer.policy.version
    state = {"format_version": FORMAT_VERSION, "step": step, "weights_version": version}
    with atomic(folder / f"step-{step:08d}") as scratch:
        scratch.mkdir()
        try:
            save_file(tensors, scratch / "tensors.safetensors")
        except SafetensorError as error:
            raise RunError(f"{folder}: cannot write a checkpoint: {describe(error)}") from error
        (scratch / "state.json").write_text(json.dumps(state), encoding="utf-8")
    for old in _list(folder)[:-keep]:
        shutil.rmtree(old)


def _list(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-{'[0-9]' * 8}"))
