"""What a robot's policy is first taught from."""

from dataclasses import dataclass

from rolltree.actions.chunks import Floats
from rolltree.episodes.image import Image


@dataclass(frozen=True)
class Moment:
    """What the robot knew, and the chunk of actions that followed."""

    task: str
    state: Floats | None
    frame: Image | None
    chunk: Floats


@dataclass(frozen=True)
class Demonstrations:
    moments: list[Moment]
    low: Floats
    high: Floats
    """The bounds of an action."""
    columns: tuple[int, ...] | None = None
    """Those of the state that matter, if not all."""
