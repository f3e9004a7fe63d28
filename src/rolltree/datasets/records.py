"""Rows of a text file, kept as byte ranges and parsed when asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolltree.datasets.spool import Spool
from rolltree.datasets.table import MAX_ROWS, Row
from rolltree.datasets.text import decode, opened
from rolltree.errors import InputError

MAX_LINE_BYTES = 2**30

Indices = NDArray[np.int64]


def spool_lines(path: Path) -> tuple[Spool, Indices]:
    """A UTF-8 copy of the file, and the offset of each line's start and of the last one's end."""
    offsets = [np.zeros(1, np.int64)]

    def encoded(pieces: Iterator[str]) -> Iterator[bytes]:
        size = lines = line_start = 0
        for piece in pieces:
            chunk = piece.encode()
            ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + size + 1
            offsets.append(ends)
            size, lines = size + len(chunk), lines + len(ends)
            line_start = ends[-1] if len(ends) else line_start
            if size - line_start > MAX_LINE_BYTES:
                raise InputError(f"{path}, line {lines + 1}: a line may have up to 1 GiB.")
            if lines > MAX_ROWS:
                raise InputError(f"{path}: a file may have up to {MAX_ROWS:,} lines. Split it.")
            yield chunk
        if size > line_start:
            offsets.append(np.array([size + 1]))
            yield b"\n"

    with opened(path) as file:
        spool = Spool(encoded(decode(file, str(path))), str(path))
    return spool, np.concatenate(offsets)


@dataclass
class Records:
    name: str
    columns: tuple[str, ...]
    spool: Spool
    starts: Indices
    ends: Indices
    lines: Indices
    parse: Callable[[bytes], Row]
    # Gathered while the file was checked, which saves parsing it again for each of them.
    kept: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(self.starts)

    def row(self, index: int) -> Row:
        return self.parse(self.spool.read(int(self.starts[index]), int(self.ends[index])))

    def column(self, name: str) -> list[Any]:
        if name in self.kept:
            return list(self.kept[name])
        values = []
        for first in range(0, len(self), 256):
            starts = self.starts[first : first + 256].tolist()
            ends = self.ends[first : first + 256].tolist()
            base = starts[0]
            block = self.spool.read(base, ends[-1])
            values += [
                self.parse(block[start - base : end - base]).get(name)
                for start, end in zip(starts, ends, strict=True)
            ]
        return values

    def place(self, index: int) -> str:
        # A whole JSON list may stand on one line.
        line = self.lines[index]
        shared = np.count_nonzero(self.lines[max(index - 1, 0) : index + 2] == line) > 1
        return f"line {line}, row index {index}" if shared else f"line {line}"

    def fingerprint(self) -> str:
        return self.spool.fingerprint()
