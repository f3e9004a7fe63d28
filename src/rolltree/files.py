"""Writes that leave either the whole file or the old one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolltree.errors import RunError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write a file or a new folder at, and then move it to `path`."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for written in [scratch, *scratch.rglob("*")]:
            if written.is_file():
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise RunError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
        elif scratch.exists():
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
