"""Weights and optimizer state, saved whole or not at all.

Tasks and random streams follow from the seed and the step, so the step is all their state.
Tensors are stored whole, so any number of ranks can go on from them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rolltree.errors import InputError, describe
from rolltree.files import atomic, discard
from rolltree.training.layout import placed_like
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
            with safe_open(self.folder / "tensors.safetensors", "pt") as file:
                stored, read = set(file.keys()), file.get_tensor
                for name, weight in trainer.weights.items():
                    weight.copy_(placed_like(weight, read(f"weights/{name}")))
                    if trainer.reference:
                        trainer.reference[name] = placed_like(weight, read(f"reference/{name}"))
                    if f"step/{name}" in stored:
                        state = {k: placed_like(weight, read(f"{k}/{name}")) for k in _MOMENTS}
                        device = weight.device if trainer.optimizer.defaults["fused"] else "cpu"
                        state["step"] = read(f"step/{name}").to(device, copy=True)
                        trainer.optimizer.state[weight] = state
        except (OSError, SafetensorError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.folder}: cannot load it: {describe(error)}") from error
        trainer.policy.weights_changed()
        trainer.policy.version = self.weights_version


_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(folder: Path, trainer: Trainer, step: int, keep: int) -> None:
    """Every rank calls this."""
    tensors = {f"reference/{name}": value for name, value in trainer.reference.items()}
    for name, weight in trainer.weights.items():
        tensors[f"weights/{name}"] = weight
        tensors |= {f"{k}/{name}": v for k, v in trainer.optimizer.state.get(weight, {}).items()}
    whole = {name: value.contiguous() for name, value in trainer.layout.gathered(tensors).items()}
    version = trainer.policy.version
    state = {"format_version": FORMAT_VERSION, "step": step, "weights_version": version}

    def write() -> None:
        with atomic(folder / f"step-{step:08d}") as scratch:
            scratch.mkdir()
            save_file(whole, scratch / "tensors.safetensors")
            (scratch / "state.json").write_text(json.dumps(state), encoding="utf-8")
        keep_last(folder, keep)

    trainer.ranks.lead(write)


def keep_last(folder: Path, count: int) -> None:
    for old in _list(folder)[:-count]:
        discard(old)


def _list(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-{'[0-9]' * 8}"))
