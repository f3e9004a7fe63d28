"""`rolltree export --format model`: a whole model, in the form that other servers read."""

import json
import logging
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open

from rolltree._util.files import atomic
from rolltree._util.outputs import check_new_folder, is_run
from rolltree.config.stored import stored_config
from rolltree.errors import InputError, describe
from rolltree.interop.card import write_card
from rolltree.interop.prompts import sample_prompts, tools_shown
from rolltree.models.adapters import merge_adapter
from rolltree.models.config import ModelConfig
from rolltree.models.fingerprint import weights_fingerprint
from rolltree.models.hardware import round_stochastically
from rolltree.models.hub import json_of
from rolltree.models.loading import load_on_host
from rolltree.models.policy import Policy, save_whole_model
from rolltree.rollout.trained_tasks import read_trained_tasks, write_trained_tasks
from rolltree.training import checkpoints

log = logging.getLogger(__name__)


def export_model(source: Path, out: Path, dtype: Literal["float32", "bfloat16"]) -> None:
    """`source` is a run, a model or a checkpoint in one, or any folder with a model or adapter."""
    check_new_folder(out)
    policy, run = load_trained(source, dequantize=True)
    model = merged(policy)
    model.generation_config.eos_token_id = list(policy.chat.stop_ids)
    for weight in model.parameters():
        weight.data = round_stochastically(weight.data, getattr(torch, dtype))
    is_builtin = not policy.chat.template_shows_tools
    tools = tools_shown(run) if run and is_builtin else []
    with atomic(out) as scratch:
        save_whole_model(model, scratch)
        policy.chat.save_for_servers(scratch, tools)
        write_trained_tasks(scratch, read_trained_tasks(source))
        write_card(scratch, weights_in(source), run, "transformers")
    if is_builtin and (tools or not (run and sample_prompts(run))):
        log.warning(
            "This model has the built-in tool format. `transformers serve` reads its calls, "
            "but llama-server and vLLM return them as text. For those, train the base model "
            "with the default model.tool_format=portable."
        )


def merged(policy: Policy) -> Any:
    return merge_adapter(policy.network) if policy.has_adapter else policy.network


def load_trained(source: Path, *, dequantize: bool = False) -> tuple[Policy, Path | None]:
    """The model on the CPU, and the run that it lies in."""
    weights = weights_in(source)
    run = next((folder for folder in weights.resolve().parents[:2] if is_run(folder)), None)
    # A small update is lost where it is added to weights in bfloat16, so merging is in float32.
    settings = dict(stored_config(run).model) if run else {}
    settings |= {"device": "cpu", "dtype": "float32", "compute_dtype": "float32"}
    if not (weights / "state.json").is_file():
        # The folder has the templates that the run used, and their files may be gone by now.
        settings |= {"name": str(weights), "chat_template": None, "response_template": None}
        policy = load_on_host(
            ModelConfig(**settings), seed=0, training=False, dequantize=dequantize
        )
    elif run is None:
        raise InputError(f"{source}: a checkpoint can be read only in its run's folder.")
    else:
        if (run / "start").is_dir():
            settings |= {"name": str(run / "start"), "chat_template": None}
        policy = load_on_host(ModelConfig(**settings), seed=0, training=True, dequantize=dequantize)
        began_on = json_of(str(run), "run.json").get("data", {}).get("model.name")
        if began_on and began_on != weights_fingerprint(name := settings["name"]):
            raise InputError(f"{source}: the weights of {name} have changed since the run began.")
        _load_trained_weights(policy, weights)
    return policy, run


def weights_in(source: Path) -> Path:
    marks = ("config.json", "adapter_config.json", "state.json")
    for folder in (source, source / "model"):
        if any((folder / name).is_file() for name in marks):
            return folder
    if saved := sorted(source.glob("checkpoints/step-*")):
        raise InputError(f"{source}: the run has no final model. Name a checkpoint: {saved[-1]}")
    cause = "holds no model" if source.is_dir() else "is not a folder"
    raise InputError(f"{source} {cause}. Give the --out folder of `rolltree train`.")


@torch.no_grad()
def _load_trained_weights(policy: Policy, folder: Path) -> None:
    try:
        state = json.loads((folder / "state.json").read_bytes())
        if state["format_version"] > checkpoints.FORMAT_VERSION:
            raise InputError("its format is newer than this release. Upgrade rolltree.")
        with safe_open(folder / "tensors.safetensors", "pt") as file:
            for name, weight in policy.trainable().items():
                weight.copy_(file.get_tensor(f"weights/{name}").view_as(weight))
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{folder}: cannot load it: {describe(error)}") from error
