"""Parquet files."""

import bisect
import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolltree.datasets.spool import Spool
from rolltree.datasets.table import Row
from rolltree.errors import InputError, describe

_BLOCK_BYTES = 2**16


def values_of(column: Any) -> list[Any]:
    """An Arrow column as a list. Equal strings share one object, since labels repeat."""
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column.to_pylist()
    encoded = column.cast(pa.large_string()).dictionary_encode(null_encoding="encode")
    if not encoded.num_chunks:
        return []
    # The chunks share one dictionary.
    texts = np.array(encoded.chunks[-1].dictionary.to_pylist(), object)
    # Not to_numpy, which imports pandas.
    codes = np.concatenate([np.from_dlpack(chunk.indices) for chunk in encoded.chunks])
    return texts[codes.astype(np.intp)].tolist()


class Parquet:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._stamp = self._current_stamp()
        self._lock = threading.Lock()
        self._blocks: tuple[Spool, list[int], list[int]] | None = None
        with self._open() as file:
            self.columns = tuple(file.schema_arrow.names)
            self._length = file.metadata.num_rows

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return Parquet, (self._path,)

    def row(self, index: int) -> Row:
        with self._lock:
            if self._blocks is None:
                self._blocks = self._unpack()
        spool, offsets, firsts = self._blocks
        block = bisect.bisect_right(firsts, index) - 1
        rows = pa.ipc.open_stream(spool.read(offsets[block], offsets[block + 1])).read_next_batch()
        try:
            return rows.slice(index - firsts[block], 1).to_pylist()[0]
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise InputError(f"{self.name}, {self.place(index)}: {describe(error)}") from error

    def column(self, name: str) -> list[Any]:
        with self._open() as file:
            return values_of(file.read([name]).column(name))

    def place(self, index: int) -> str:
        return f"row index {index}"

    def fingerprint(self) -> str:
        with self._open(), self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _unpack(self) -> tuple[Spool, list[int], list[int]]:
        """Parquet can only be read a row group at a time, so copy it into small blocks."""
        offsets, firsts = [0], [0]

        def blocks() -> Iterator[bytes]:
            with self._open() as file:
                row_bytes = self._stamp[0] // max(len(self), 1) + 1
                batch_rows = min(max(2**24 // row_bytes, 1), 8192)
                for batch in file.iter_batches(batch_rows, use_threads=False):
                    step = max(len(batch) * _BLOCK_BYTES // max(batch.nbytes, 1), 1)
                    for start in range(0, len(batch), step):
                        rows, sink = batch.slice(start, step), pa.BufferOutputStream()
                        with pa.ipc.new_stream(sink, batch.schema) as writer:
                            writer.write_batch(rows)
                        block = sink.getvalue()
                        offsets.append(offsets[-1] + len(block))
                        firsts.append(firsts[-1] + len(rows))
                        yield block

        return Spool(blocks(), self.name), offsets, firsts

    def _current_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            unchanged = self._current_stamp() == self._stamp
            if unchanged:
                with (
                    self._path.open("rb") as raw,
                    pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file,
                ):
                    yield file
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(f"{self.name}: cannot read as Parquet: {describe(error)}") from error
        if not unchanged:
            raise InputError(f"{self.name}: the file changed while it was being read.")
