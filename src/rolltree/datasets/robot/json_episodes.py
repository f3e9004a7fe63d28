"""JSON: an episode's named fields, a list of episodes, or a list of frames."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rolltree.datasets.in_memory import InMemory
from rolltree.datasets.robot.arrays import from_arrays
from rolltree.datasets.robot.fields import choose_fields
from rolltree.datasets.robot.recording import Trajectory
from rolltree.datasets.robot.rows import from_rows
from rolltree.datasets.sources import open_table
from rolltree.datasets.table import Table
from rolltree.datasets.text import read_text
from rolltree.errors import InputError

_CONTAINERS = ("episodes", "trajectories", "demos", "steps", "frames", "data")


def read_json(path: Path, wanted: Sequence[str]) -> list[Trajectory]:
    try:
        try:
            document = json.loads(read_text(path))
        except InputError:
            raise
        except ValueError as error:
            if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
                document = list(open_table(path))
            else:
                raise InputError(f"{path}: not valid JSON: {error}.") from error
        return _episodes(str(path), document, wanted)
    except RecursionError as error:
        raise InputError(f"{path}: the JSON is nested too deeply.") from error


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested objects by dotted names, so that both spellings take the same --field."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= (
            _flattened(value, f"{prefix}{key}.") if type(value) is dict else {prefix + key: value}
        )
    return flat


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is dict for item in value)


def _container(record: dict[str, Any]) -> Any:
    return next((record[key] for key in _CONTAINERS if _are_records(record.get(key))), None)


def _episodes(place: str, document: Any, wanted: Sequence[str]) -> list[Trajectory]:
    if isinstance(document, dict):
        if inner := _container(document):
            return _episodes(place, inner, wanted)
        return from_arrays(place, _flattened(document), wanted)
    if _are_records(document):
        if not _container(document[0]):
            records = [_flattened(record) for record in document]
            fields = choose_fields(place, list(records[0]), wanted)
            if not any(_is_matrix(records[0][field]) for field in fields):
                return from_rows(Table(InMemory(records, place)), fields)
    elif not (isinstance(document, list) and document and _is_matrix(document[0])):
        return from_arrays(place, {"action": document}, wanted)
    return [
        episode
        for index, item in enumerate(document)
        for episode in _episodes(f"{place}, episode {index}", item, wanted)
    ]


def _is_matrix(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)
