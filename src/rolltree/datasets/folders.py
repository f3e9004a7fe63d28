"""Finding the files of tasks in a data set's folder."""

import re
from pathlib import Path

from rolltree.errors import InputError

_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def task_files(source: str) -> tuple[str, str | None]:
    """What to train on and what to evaluate on. Anything but a folder is the first as it is."""
    folder = Path(source)
    if not folder.is_dir():
        return source, None
    files = [f for f in sorted(folder.iterdir()) if f.suffix.lower() in _TABLES]
    files = [f for f in files if "corpus" not in f.stem.lower()]
    training, testing = (
        [f for f in files if set(re.split(r"[^a-z]+", f.stem.lower())) & words]
        for words in ({"train"}, {"test", "val", "valid", "validation", "dev", "eval"})
    )
    if len(files) == 1:
        return str(files[0]), None
    if len(training) == 1 and len(testing) <= 1:
        return str(training[0]), str(testing[0]) if testing else None
    found = ", ".join(f.name for f in files[:10]) or "no table"
    raise InputError(f"{source}: name the file of tasks in this folder. It has {found}.")
