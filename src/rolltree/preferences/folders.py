"""Refusing a folder for results before the slow work, and not after it."""

import os
from pathlib import Path

from rolltree.errors import InputError


def check_new_folder(folder: Path) -> None:
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if existing == folder and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"{folder}: already exists, and is never overwritten. Name another.")
    except OSError as error:
        raise InputError(f"{folder}: cannot write: {error.strerror or error}.") from error
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{folder}: cannot write in {existing}.")
