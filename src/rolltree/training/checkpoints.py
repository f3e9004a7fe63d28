"""Weights and optimizer state, saved whole or not at all.

The order of tasks and the random streams follow from the seed and the step.
Tensors are stored whole, so any number of ranks can go on from them.
"""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rolltree._util.files import atomic, discard
from rolltree.envs.protocol import LearnedReward
from rolltree.errors import InputError, describe
from rolltree.rollout.adaptive import AdaptiveState
from rolltree.rollout.adaptive_store import write_state
from rolltree.training.parallelism import placed_like
from rolltree.training.trainer import Trainer

FORMAT_VERSION = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(
    trainer: Trainer,
    folder: Path,
    step: int,
    adaptive: AdaptiveState,
    reward: LearnedReward | None = None,
) -> None:
    tensors = {f"reference/{name}": value for name, value in trainer.reference.items()}
    for name, weight in trainer.weights.items():
        tensors[f"weights/{name}"] = weight
        tensors |= {f"{k}/{name}": v for k, v in trainer.optimizer.state.get(weight, {}).items()}
    whole = {k: value.contiguous() for k, value in trainer.parallelism.gathered(tensors).items()}
    whole |= trainer.reference_cache.tensors() if trainer.ranks.is_main else {}
    version = trainer.policy.version
    state = {"format_version": FORMAT_VERSION, "step": step, "weights_version": version}

    def write() -> None:
        with atomic(folder) as scratch:
            scratch.mkdir()
            save_file(whole, scratch / "tensors.safetensors")
            (scratch / "state.json").write_text(json.dumps(state), encoding="utf-8")
            if adaptive != AdaptiveState():
                write_state(adaptive, scratch)
            if reward:
                reward.save(scratch, step)

    trainer.ranks.on_rank_zero(write)


@torch.no_grad()
def load_checkpoint(trainer: Trainer, folder: Path) -> int:
    """Returns its step."""
    try:
        state = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("its format is newer than this release. Upgrade rolltree.")
        with safe_open(folder / "tensors.safetensors", "pt") as file:
            stored, read = set(file.keys()), file.get_tensor
            for name, weight in trainer.weights.items():  # Before anything is overwritten.
                if (shape := file.get_slice(f"weights/{name}").get_shape()) != list(weight.shape):
                    raise InputError(f"{name} has the shape {shape}, not {list(weight.shape)}.")
            trainer.policy.weights_changed()
            trainer.optimizer.zero_grad()
            trainer.optimizer.state.clear()
            cached = (name for name in stored if name.startswith("reference_logprobs/"))
            trainer.reference_cache.load({name: read(name) for name in cached})
            for name, weight in trainer.weights.items():
                weight.copy_(placed_like(weight, read(f"weights/{name}")))
                if f"reference/{name}" in stored:
                    trainer.reference[name] = placed_like(weight, read(f"reference/{name}"))
                if f"step/{name}" in stored:
                    adam = {k: placed_like(weight, read(f"{k}/{name}")) for k in _MOMENTS}
                    device = weight.device if trainer.optimizer.defaults["fused"] else "cpu"
                    adam["step"] = read(f"step/{name}").to(device, copy=True)
                    trainer.optimizer.state[weight] = adam
        trainer.policy.version = state["weights_version"]
        return state["step"]
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{folder}: cannot load it: {describe(error)}") from error


def save_model(trainer: Trainer, folder: Path) -> None:
    """Write safetensors that plain transformers, or peft for an adapter, loads."""
    policy, weights = trainer.policy, None
    if trainer.parallelism.sharded:
        state = policy.trainable() if policy.has_adapter else policy.network.state_dict()
        weights = trainer.parallelism.gathered(state)

    def write() -> None:
        with atomic(folder) as scratch:
            policy.save_weights(scratch, weights)
            policy.chat.save(scratch)
            (scratch / "README.md").unlink(missing_ok=True)
            discard(folder)  # An earlier model goes only now that this one is written.

    trainer.ranks.on_rank_zero(write)
