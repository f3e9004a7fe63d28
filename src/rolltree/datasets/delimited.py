"""CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
import io
import itertools
import operator
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rolltree.datasets.records import Indices, Records
from rolltree.datasets.regular_csv import find_rows, read_columns
from rolltree.datasets.spool import Spool
from rolltree.datasets.table import Row, fold, quoted
from rolltree.errors import InputError

MAX_CELL_CHARACTERS = 2**28
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 30
_SAMPLE_LINES = 300


class _QuoteError(InputError):
    pass


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: tuple[str, ...]
    header_lines: int
    quotes: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
        )

    def cells(self, record: bytes) -> list[str]:
        return next(self.reader([record.decode().rstrip(" \n")]))

    def __call__(self, record: bytes) -> Row:
        return dict(zip(self.header, self.cells(record), strict=False))


def read_delimited(spool: Spool, offsets: Indices, keep: set[str], expected: set[str]) -> Records:
    """Check every row, and note where it lies.

    `keep` and `expected` are folded names: of columns to gather, and of those that mark the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    sample = spool.read(0, int(offsets[:_SAMPLE_LINES][-1])).decode()
    layout = _layout(sample, expected, spool.name)
    start = int(offsets[layout.header_lines])
    if rows := find_rows(spool, start, layout.delimiter, len(layout.header), layout.cells):
        names = [name for name in layout.header if fold(name) in keep]
        if (kept := read_columns(spool, start, layout.delimiter, layout.header, names)) is not None:
            lines = np.searchsorted(offsets, rows[0], side="right")
            return Records(spool.name, layout.header, spool, *rows, lines, layout, kept)
    try:
        return _scan(spool, offsets, layout, keep)
    except _QuoteError as error:
        if layout.delimiter != "\t":
            raise
        # Many programs write TSV with no quoting at all, so that a quote is just a character.
        try:
            return _scan(spool, offsets, replace(layout, quotes=False), keep)
        except InputError:
            raise error from None


def _layout(sample: str, expected: set[str], name: str) -> Layout:
    declared = re.match(r'"?sep=(.)"?[ ,;\t]*\n', sample, re.IGNORECASE)
    delimiters = declared[1] if declared and declared[1] in _DELIMITERS + ":" else _DELIMITERS
    candidates = [_candidate(sample, d, expected, bool(declared)) for d in delimiters]
    _, layout = max(candidates, key=operator.itemgetter(0))
    cells = [cell.strip() for cell in layout.header]
    while cells and not cells[-1]:
        cells.pop()
    header = tuple(cell or f"column {number}" for number, cell in enumerate(cells, 1))
    repeated = [cell for cell, count in Counter(header).items() if count > 1]
    if repeated:
        raise InputError(
            f"{name}, line {layout.header_lines}: the header has {quoted(repeated)} more than "
            "once. Give each column its own name."
        )
    return replace(layout, header=header)


def _candidate(
    sample: str, delimiter: str, expected: set[str], declared: bool
) -> tuple[tuple[float, ...], Layout]:
    """The likeliest header under one delimiter, and how well it fits the rows below it."""
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    rows = [
        (cells, reader.line_num)
        for cells in reader
        if "".join(cells).strip() and not (declared and reader.line_num == 1)
    ]
    if not rows:
        return (0,), Layout(delimiter, (), 0)
    filled = [sum(bool(cell.strip()) for cell in cells) for cells, _ in rows]
    usual = sorted(filled)[len(filled) // 2]

    def likeness(index: int) -> tuple[int, bool, bool]:
        cells = rows[index][0]
        hits = len(expected & {fold(cell) for cell in cells if len(cell) < 100})
        comment = cells[0].startswith("# ") and filled[index] < max(usual, 2)
        # pandas leaves the name of its index column empty.
        wide = filled[index] + (not cells[0].strip() and filled[index] > 1) >= usual
        return hits, not comment, wide

    top = max(range(min(len(rows), _ROWS_ABOVE_HEADER)), key=likeness)
    header, line = rows[top]
    below = rows[top + 1 :]
    agreeing = sum(len(cells) == len(header) for cells, _ in below) / max(len(below), 1)
    fit = (
        likeness(top)[0],
        filled[top] > 1,
        -top * (filled[top] > 1),
        agreeing * (filled[top] > 1),
    )
    return fit, Layout(delimiter, tuple(header), line)


def _scan(spool: Spool, offsets: Indices, layout: Layout, keep: set[str]) -> Records:
    width = len(layout.header)
    kept: dict[str, list[Any]] = {name: [] for name in layout.header if fold(name) in keep}
    gathered = [(layout.header.index(name), values.append) for name, values in kept.items()]
    shared: dict[str, str] = {}
    firsts, lasts = array("q"), array("q")
    above = last = layout.header_lines
    spool.file.seek(0)
    lines = map(bytes.decode, itertools.islice(spool.file, above, None))
    reader = layout.reader(map(operator.methodcaller("rstrip", " \n"), lines))
    try:
        for cells in reader:
            first, last = last, above + reader.line_num
            if len(cells) != width or not cells[0].strip():
                if not "".join(cells).strip():
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise _ragged(f"{spool.name}, line {first + 1}", len(cells), layout)
            if gathered:
                if last - first > 1:
                    # The scan strips line ends, which belong to a cell of several lines.
                    cells = layout.cells(spool.read(int(offsets[first]), int(offsets[last])))
                for position, append in gathered:
                    append(shared.setdefault(cells[position], cells[position]))
            firsts.append(first)
            lasts.append(last)
    except csv.Error as error:
        cause = (
            f"a cell may have up to {MAX_CELL_CHARACTERS:,} characters"
            if "field limit" in str(error)
            else "a cell opens with a quote that does not close at the cell's end. Put the whole "
            'cell in quotes, and double the quotes inside it ("")'
        )
        raise _QuoteError(f"{spool.name}, line {last + 1}: {cause}.") from None
    begin, end = np.array(firsts, np.int64), np.array(lasts, np.int64)
    return Records(
        spool.name, layout.header, spool, offsets[begin], offsets[end], begin + 1, layout, kept
    )


def _ragged(where: str, cells: int, layout: Layout) -> InputError:
    separator = quoted([layout.delimiter])
    advice = (
        f"Put quotes around a cell that contains {separator}."
        if cells > len(layout.header)
        else f"Add a {separator} for each empty cell, and quote a cell that has a line break."
    )
    return InputError(
        f"{where}: {cells} {'cell' if cells == 1 else 'cells'}, but the header on line "
        f"{layout.header_lines} has {len(layout.header)}. {advice}"
    )
