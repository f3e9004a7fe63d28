"""Rows that are already Python objects."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import PIL.Image

from rolltree.datasets.table import Row
from rolltree.episodes.image import Image
from rolltree.errors import InputError, describe


class InMemory:
    def __init__(self, rows: Sequence[Any], name: str) -> None:
        self.name = name
        self._rows = list(rows)
        columns: dict[str, Any] = {}
        for index, row in enumerate(self._rows):
            if type(row) is not dict and not isinstance(row, Mapping):
                raise InputError(
                    f"{name}, {self.place(index)}: a row must be a dict, not {type(row).__name__}."
                )
            columns.update(row)
        for column in columns:
            if not isinstance(column, str):
                raise InputError(f"{name}: a column's name must be text, not {column!r}.")
        self.columns = tuple(columns)

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Row:
        return self._rows[index]

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self._rows]

    def place(self, index: int) -> str:
        return f"row index {index}"

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        encode = json.JSONEncoder(default=_content).encode
        for index, row in enumerate(self._rows):
            try:
                digest.update(encode(sorted(row.items())).encode())
            except (TypeError, ValueError, OSError, RecursionError) as error:
                raise InputError(f"{self.name}, {self.place(index)}: {describe(error)}") from error
        return digest.hexdigest()


def _content(value: Any) -> Any:
    if isinstance(value, Image):
        return value.digest
    if isinstance(value, PIL.Image.Image):
        return [value.mode, value.size, value.getpalette(), value.tobytes()]
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value.tolist() if hasattr(value, "tolist") else str(value)
