"""A quick scan of CSV as programs write it. Anything else is left to the csv module."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rolltree.datasets.parquet import values_of
from rolltree.datasets.records import Indices
from rolltree.datasets.spool import Spool

_BLOCK_BYTES = 2**21
_QUOTE, _NEWLINE, _SPACE = b'"\n '
# White space, a quote, and the bytes with which Unicode's other spaces begin.
_MAY_BE_BLANK = [*range(_SPACE + 1), _QUOTE, 0xC2, 0xE1, 0xE2, 0xE3]


def find_rows(
    spool: Spool, start: int, delimiter: str, width: int, cells: Callable[[bytes], list[str]]
) -> tuple[Indices, Indices] | None:
    """Where each row starts and ends; or None, unless all are RFC 4180 with `width` cells."""
    separator = ord(delimiter)
    starts, ends = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    while start < spool.size:
        block = spool.read(start, min(start + _BLOCK_BYTES, spool.size))
        data = np.frombuffer(block, np.uint8)
        quotes = np.flatnonzero(data == _QUOTE)
        breaks = _unquoted(data, _NEWLINE, quotes)
        if not len(breaks):
            return None
        # Ending on a line break, so that index -1 is what stands before the first row.
        data, quotes = data[: breaks[-1] + 1], quotes[quotes < breaks[-1]]
        separators = _unquoted(data, separator, quotes)
        firsts = np.concatenate([[0], breaks[:-1] + 1])
        firsts, breaks = firsts[firsts < breaks], breaks[firsts < breaks]
        beside_quotes = data[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
        if (
            not np.isin(beside_quotes, [separator, _NEWLINE, _QUOTE]).all()
            or (np.diff(np.searchsorted(separators, breaks), prepend=0) != width - 1).any()
            or (data[np.concatenate([firsts, separators + 1, breaks - 1])] == _SPACE).any()
        ):
            return None
        doubtful = np.isin(data[firsts + (data[firsts] == _QUOTE)], [separator, *_MAY_BE_BLANK])
        for first, last in zip(firsts[doubtful].tolist(), breaks[doubtful].tolist(), strict=True):
            if not "".join(cells(block[first:last])).strip():
                return None
        starts.append(firsts + start)
        ends.append(breaks + start + 1)
        start += len(data)
    return np.concatenate(starts), np.concatenate(ends)


def read_columns(
    spool: Spool, start: int, delimiter: str, header: Sequence[str], names: Sequence[str]
) -> dict[str, list[Any]] | None:
    """Some columns of a file that `find_rows` accepts."""
    if not names:
        return {}
    spool.file.seek(start)
    try:
        table = pyarrow.csv.read_csv(
            spool.file,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, column_names=header
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                include_columns=names, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except pa.ArrowException:
        return None
    columns = {name: values_of(table[name]) for name in names}
    del table
    pa.default_memory_pool().release_unused()
    return columns


def _unquoted(data: np.ndarray, byte: int, quotes: Indices) -> Indices:
    found = np.flatnonzero(data == byte)
    return found[np.searchsorted(quotes, found) % 2 == 0]
