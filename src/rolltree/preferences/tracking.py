"""How slow work tells its caller how far it is."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

Track = Callable[[Sequence[Any], str], Iterable[Any]]
"""Takes a stage's items and its name, and yields the items, as `tqdm.tqdm` does."""


def untracked(items: Sequence[Any], stage: str) -> Iterable[Any]:
    return items
