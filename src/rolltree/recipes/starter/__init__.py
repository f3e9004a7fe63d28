"""`rolltree init`, and the files that it writes."""

from pathlib import Path

from rolltree.errors import InputError
from rolltree.files import write_text

_FILES = ("env.py", "config.toml")


def init(folder: str | Path) -> Path:
    """Write an environment and its config into `folder`. Returns the config's path."""
    for path in (Path(folder, name) for name in _FILES):
        if path.exists() or path.parent.is_file():
            raise InputError(
                f"{path if path.exists() else folder} exists, and is never overwritten."
            )
    for name in _FILES:
        write_text(Path(folder, name), Path(__file__).with_name(name).read_text(encoding="utf-8"))
    return Path(folder, "config.toml")
