"""A private copy of a file's content: it takes no memory, and later edits cannot reach it."""

import hashlib
import mmap
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

from rolltree.errors import InputError, RunError

MAX_BYTES = 2**37


class Spool:
    def __init__(self, chunks: Iterable[bytes], name: str) -> None:
        self.name = name
        self.size = 0
        try:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            for chunk in chunks:
                self.size += self.file.write(chunk)
                if self.size > MAX_BYTES:
                    raise InputError(f"{name}: a table may have up to 128 GiB. Split it.")
            self.file.seek(0)
        except OSError as error:
            raise RunError(
                f"{name}: cannot make a working copy in {tempfile.gettempdir()}: "
                f"{error.strerror or error}. Set TMPDIR to a folder with room for it."
            ) from error

    def read(self, start: int, end: int) -> bytes:
        """Threads and forked workers share the file's position, so this does not use it."""
        if end <= start:
            return b""
        base = start - start % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(
            self.file.fileno(), end - base, offset=base, access=mmap.ACCESS_READ
        ) as window:
            return window[start - base :]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for start in range(0, self.size, 2**22):
            digest.update(self.read(start, min(start + 2**22, self.size)))
        return digest.hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ([self.read(0, self.size)], self.name)
