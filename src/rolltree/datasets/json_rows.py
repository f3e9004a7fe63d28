"""JSON Lines, and JSON in its usual layouts."""

import io
import itertools
import json
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json

from rolltree.datasets.in_memory import InMemory
from rolltree.datasets.records import Indices, Records
from rolltree.datasets.spool import Spool
from rolltree.datasets.table import MAX_COLUMNS, Row, Storage, fold, quoted
from rolltree.errors import InputError

MAX_DOCUMENT_BYTES = 2**30
_GAP = re.compile(r"[\s,]*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "tasks", "questions", "trajectories"}
_BOM = b"\xef\xbb\xbf"

# A row's start, its end and its value; and the same for several rows.
_Found = Iterator[tuple[int, int, Any]]
_Batches = Iterator[tuple[Sequence[int], Sequence[int], Sequence[Any]]]


def read_json(spool: Spool, offsets: Indices, keep: set[str], one_a_line: bool) -> Storage:
    """Check every row, and note where it lies. `keep` has the folded names of columns to gather."""
    head = spool.read(0, min(spool.size, 2**16)).lstrip()
    first_line = head.partition(b"\n")[0].rstrip()
    spread = head.startswith(b"[") or first_line == b"{"
    if not one_a_line and b"\n" in head and not first_line.endswith(b"}"):
        spread = True
    batches = _batched(_values(spool, offsets)) if spread else _lines(spool, offsets)
    starts, ends = array("q"), array("q")
    columns: dict[str, None] = {}
    kept: dict[str, list[Any]] = {}
    for row_starts, row_ends, rows in batches:
        if set(map(type, rows)) != {dict}:
            wrong = next(index for index, row in enumerate(rows) if type(row) is not dict)
            raise InputError(
                f"{spool.name}, line {_line(offsets, row_starts[wrong])}: a row must be a JSON "
                f'object, such as {{"question": "..."}}; found {quoted([rows[wrong]])}.'
            )
        familiar = set().union(*rows) <= columns.keys()
        for name in () if familiar else itertools.chain.from_iterable(rows):
            if name not in columns and fold(name) in keep:
                kept[name] = [None] * len(starts)
            columns[name] = None
        if len(columns) > MAX_COLUMNS:
            raise InputError(
                f"{spool.name}, line {_line(offsets, row_starts[-1])}: over {MAX_COLUMNS:,} "
                "different keys by here. Rows should share their keys."
            )
        for name, values in kept.items():
            values += map(dict.get, rows, itertools.repeat(name))
        starts.fromlist(list(row_starts))
        ends.fromlist(list(row_ends))
    if len(starts) == 1 and not one_a_line and not head.startswith(b"["):
        inner = _unwrap(rows[0], spool.name)
        if inner is not None:
            return InMemory(inner, spool.name)
    first, last = np.array(starts, np.int64), np.array(ends, np.int64)
    lines = np.searchsorted(offsets, first, side="right").astype(np.int64)
    return Records(spool.name, tuple(columns), spool, first, last, lines, _parse, kept)


def _parse(record: bytes) -> Row:
    return from_json(record)


def _batched(found: _Found) -> _Batches:
    while batch := list(itertools.islice(found, 64)):
        starts, ends, rows = zip(*batch, strict=True)
        yield starts, ends, rows


def _lines(spool: Spool, offsets: Indices) -> _Batches:
    first = 0
    while first < len(offsets) - 1:
        last = int(np.searchsorted(offsets, offsets[first] + 2**16))
        edges = offsets[first : last + 1].tolist()
        lines = io.BytesIO(spool.file.read(edges[-1] - edges[0])).readlines()
        try:
            rows = list(map(from_json, lines))
        except ValueError:
            yield from _batched(_one_by_one(lines, edges[1:], spool.name, first + 1))
        else:
            yield edges[:-1], edges[1:], rows
        first = last


def _one_by_one(lines: list[bytes], ends: list[int], name: str, first_line: int) -> _Found:
    for number, (line, end) in enumerate(zip(lines, ends, strict=True), first_line):
        # Files that were joined keep their byte order marks.
        record = line.removeprefix(_BOM)
        if record.decode().strip():
            yield end - len(record), end, _checked(record.rstrip(), name, number)


def _values(spool: Spool, offsets: Indices) -> _Found:
    """The items of a list, or values that follow each other over several lines."""
    if spool.size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{spool.name}: JSON may have up to 1 GiB. Save it as JSON Lines.")
    # In Latin-1 a character's index is its byte offset.
    text = spool.read(0, spool.size).decode("latin-1")
    scan = json.JSONDecoder(parse_int=str).raw_decode
    position = _skip(text, 0)
    in_list = text.startswith("[", position)
    position += in_list
    while (position := _skip(text, position)) < len(text):
        if in_list and text[position] == "]":
            if (position := _skip(text, position + 1)) == len(text):
                return
            raise _invalid(spool.name, _line(offsets, position), "more text after the list's end")
        try:
            end = scan(text, position)[1]
        except json.JSONDecodeError as error:
            raise _invalid(spool.name, error.lineno, error.msg.removesuffix(" at")) from None
        except RecursionError:
            raise _invalid(spool.name, _line(offsets, position), "recursion limit") from None
        record = text[position:end].encode("latin-1")
        try:
            yield position, end, from_json(record)
        except ValueError:
            _checked(record, spool.name, _line(offsets, position))
            raise
        position = end
    if in_list:
        raise _invalid(spool.name, len(offsets) - 1, "the list never ends, as in a cut-off file")


def _checked(record: bytes, name: str, first_line: int) -> Any:
    try:
        return from_json(record)
    except ValueError as error:
        cause, _, place = str(error).partition(" at line ")
        line, _, column = place.partition(" column ")
        raise _invalid(name, first_line + int(line or 1) - 1, f"{cause}, column {column}") from None


def _invalid(name: str, line: int, cause: str) -> InputError:
    if "recursion limit" in cause:
        cause = "nested over 200 levels deep"
    elif "EOF" in cause:
        cause = "the line ends in the middle of a value"
    return InputError(f"{name}, line {line}: not valid JSON: {cause}.")


def _unwrap(document: Row, name: str) -> list[Any] | None:
    """The rows inside a file's only object, or None if that object is itself a row."""
    values = list(document.values())
    tables = [
        key
        for key, value in document.items()
        if isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and "role" not in value[0]
    ]
    if values and len(tables) == len(values) > 1:
        raise InputError(
            f"{name}: holds several lists of rows: {quoted(tables)}. Save one as a file of its own."
        )
    for key in tables:
        if len(document) == 1 or fold(key) in _WRAPPERS:
            return document[key]
    # pandas writes {"column": {"0": ..., "1": ...}} unless told otherwise.
    if values and all(isinstance(value, dict) for value in values):
        labels = values[0].keys()
        if all(map(str.isdigit, labels)) and all(value.keys() == labels for value in values):
            return [{key: document[key][label] for key in document} for label in labels]
        return values
    if values and all(_is_column(value) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not any(
        isinstance(item, dict) and "role" in item for item in value[:1]
    )


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _line(offsets: Indices, position: int) -> int:
    return int(np.searchsorted(offsets, position, side="right"))
