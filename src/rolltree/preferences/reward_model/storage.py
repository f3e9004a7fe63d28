"""A reward model's saved form: settings in JSON, the head in safetensors, and no code."""

import hashlib
import json
from pathlib import Path

import pydantic
import safetensors.torch
from pydantic import Field
from torch import Tensor

from rolltree._util.files import atomic
from rolltree._util.outputs import check_output, json_has
from rolltree._util.settings import Section
from rolltree.datasets.text import opened
from rolltree.errors import InputError, describe

SETTINGS = "reward_model.json"
WEIGHTS = "reward_model.safetensors"
VERSION = 2
MAX_BYTES = 2**28


class Settings(Section):
    encoder: str = Field(min_length=1)
    text_encoder: str = Field(min_length=1)
    image_size: int = Field(ge=8, le=1024)
    layers: int = Field(ge=1)
    frames: int = Field(ge=1, le=64)
    tasks: tuple[str, ...] = ()


def checked(**settings: object) -> Settings:
    try:
        return Settings.model_validate(settings)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{fault['loc'][0]}: {fault['msg']}.") from None


def save(folder: Path, settings: Settings, tensors: dict[str, Tensor]) -> None:
    earlier = json_has(folder / SETTINGS, "format_version", "weights_sha256")
    for name in (SETTINGS, WEIGHTS):
        check_output(folder / name, lambda _: earlier)
    weights = safetensors.torch.save(tensors)
    document = {
        "format_version": VERSION,
        "settings": settings.model_dump(),
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }
    with atomic(folder / SETTINGS) as text, atomic(folder / WEIGHTS) as binary:
        text.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        binary.write_bytes(weights)


def load(folder: Path) -> tuple[Settings, dict[str, Tensor]]:
    if not (folder / SETTINGS).exists():
        raise InputError(f"{folder}: not a saved reward model: there is no {SETTINGS}.")
    text, weights = _read(folder / SETTINGS), _read(folder / WEIGHTS)
    try:
        document = json.loads(text)
        if document["format_version"] not in (1, VERSION):
            raise InputError(
                f"it has format version {document['format_version']}, "
                f"and this rolltree reads up to version {VERSION}. Upgrade rolltree."
            )
        if hashlib.sha256(weights).hexdigest() != document["weights_sha256"]:
            raise InputError(f"{WEIGHTS} is damaged, or was saved with another {SETTINGS}.")
        return checked(**document["settings"]), safetensors.torch.load(weights)
    except (ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder}: cannot load the reward model: {describe(error)}") from error


def _read(path: Path) -> bytes:
    with opened(path) as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise InputError(f"{path}: a reward model's file may have up to 256 MiB.")
        return content
