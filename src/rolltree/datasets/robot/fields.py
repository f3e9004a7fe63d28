"""Which of a file's named fields hold the actions, and which tell its episodes apart."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from rolltree.datasets.table import fold, quoted
from rolltree.errors import InputError, did_you_mean

_EPISODE = re.compile(r"(episode|ep|trajectory|traj|demo|trial)(index|idx|id|number|num|no)?")
_NUMBERED_ACTION = re.compile(r"actions?\d+")


def episode_field(names: Iterable[str]) -> str | None:
    return next((name for name in names if _EPISODE.fullmatch(fold(name))), None)


def default_fields(names: Sequence[str]) -> list[str]:
    """`action` or `actions`, or else `action_0`, `action_1` and so on; or none."""
    exact = [name for name in names if fold(name) in ("action", "actions")]
    return exact[:1] or [name for name in names if _NUMBERED_ACTION.fullmatch(fold(name))]


def choose_fields(place: str, names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The wanted fields in the order given. One may be a pattern, such as `joint_*`."""
    if not wanted:
        if chosen := default_fields(names):
            return chosen
        likely = [name for name in names if "action" in fold(name)]
        raise InputError(
            f"{place}: no field named action or actions; found {quoted(likely or names) or 'none'}."
            " Name each one to read with --field."
        )
    chosen = []
    for field in wanted:
        found = (
            [name for name in names if name == field]
            or [name for name in names if fnmatchcase(name, field)]
            or [name for name in names if fold(name) == fold(field) and "*" not in field]
        )
        if not found:
            raise InputError(
                f"{place}: no field named {field}; found {quoted(names) or 'none'}."
                + did_you_mean(field, names)
            )
        chosen += found
    return list(dict.fromkeys(chosen))
