"""Text in whatever encoding it was saved."""

import codecs
import io
import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rolltree.errors import InputError

MAX_TEXT_BYTES = 2**30
_CHUNK = 2**20
_SAVE_AS_UTF8 = "Save the file as UTF-8."
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a ZIP archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\x80\x04\x95": "a pickle, which can run code when read. Save it as JSON Lines",
    b"\x80\x05\x95": "a pickle, which can run code when read. Save it as JSON Lines",
    b"\x89PNG": "an image, not text",
    b"\xff\xd8\xff": "an image, not text",
    b"%PDF-": "a PDF, not text",
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
}
_CODE_PAGES = [
    *(f"cp{number}" for number in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 932, 949, 950)),
    "gb18030",
]
# Western text has its accents one or two at a time, and no signs inside its words.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[^\x00-\x7f\xa0]{5}"
    r"|[^\W\d][¡-¬¯-³µ¶\xb8-º¼-¿ƒ†‡‰][^\W\d]|[ƒ†‡¤¦¨¬¯\xb8\u02c6\u02dc]"
)

logger = logging.getLogger(__name__)


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file's content, with Unix line ends, whichever usual encoding it has."""
    with opened(Path(path)) as file:
        if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: a text file may have up to 1 GiB. Split it.")
        return "".join(decode(file, str(path)))


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a user's file; the system's complaints become input errors."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise InputError(f"{path}: is {kind}, not a file.")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read: {error.strerror or error}.") from error


def decode(file: BinaryIO, name: str) -> Iterator[str]:
    """The file's text in pieces, without a byte order mark and with Unix line ends."""
    encoding = _encoding(file, name)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    file.seek(0)
    try:
        while chunk := file.read(_CHUNK):
            yield decoder.decode(chunk)
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise _damaged(file, name, encoding) from None


def _encoding(file: BinaryIO, name: str) -> str:
    head = file.read(4096)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{name}: this is {kind}.")
    for mark, marked in _MARKS.items():
        if head.startswith(mark):
            return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:
        if min(even, odd) > max(even, odd) / 4:
            raise InputError(f"{name}: this is binary data, not text.")
        return "utf-16-be" if even > odd else "utf-16-le"
    sample = _lines_beyond_ascii(file)
    text = sample.decode("utf-8", errors="ignore")
    beyond_ascii = len(sample) - len(text.encode("ascii", errors="ignore"))
    invalid = len(sample) - len(text.encode())
    # Mostly valid UTF-8 is a damaged file, which a code page would turn into nonsense.
    if invalid <= beyond_ascii / 4:
        return "utf-8"
    encoding = _code_page(sample)
    if encoding is None:
        raise _damaged(file, name, "utf-8")
    example = next(word for word in sample.decode(encoding).split(" ") if not word.isascii())
    logger.warning(
        "%s: not UTF-8, so read as %s. If %r looks wrong, save the file as UTF-8.",
        *(name, encoding, example[-40:]),
    )
    return encoding


def _lines_beyond_ascii(file: BinaryIO) -> bytes:
    file.seek(0)
    sample = b""
    while len(sample) < 2**16 and (chunk := file.read(2**16) + file.readline(2**28)):
        if not chunk.isascii():
            sample += b"".join(line for line in chunk.splitlines(True) if not line.isascii())
    return sample


def _code_page(sample: bytes) -> str | None:
    import charset_normalizer

    # Only the words in question: the ASCII around them makes every code page look right.
    words = b" ".join(word for word in re.split(rb'[\s,;"]+', sample) if not word.isascii())
    matches = charset_normalizer.from_bytes(words, cp_isolation=_CODE_PAGES)
    matches_that_fit = [match for match in matches if _decodes(sample, match.encoding)]
    if _decodes(sample, "cp1252") and not _NOT_WESTERN.search(sample.decode("cp1252")):
        return "cp1252"
    if not matches_that_fit:
        return None
    best, *others = matches_that_fit
    tied = any(
        other.chaos <= best.chaos + 0.01 and other.coherence >= best.coherence - 0.05
        for other in others
    )
    return None if tied else best.encoding


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeError:
        return False
    return True


def _damaged(file: BinaryIO, name: str, encoding: str) -> InputError:
    file.seek(0)
    lines = io.TextIOWrapper(file, encoding, errors="replace")
    number = next((n for n, line in enumerate(lines, 1) if "\ufffd" in line), 1)
    lines.detach()
    return InputError(
        f"{name}, line {number}: this is not valid {encoding.removesuffix('-sig').upper()}, "
        f"and no other encoding clearly fits the file. {_SAVE_AS_UTF8}"
    )
