"""What a robot's environment gives its first SFT and its action tokenizer to learn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rolltree.actions.chunks import Floats
from rolltree.episodes.record import Image
from rolltree.robot.codec import CAMERA, STATE, as_image, is_named


@dataclass(frozen=True)
class Moment:
    """What the robot knew, and the chunk of actions that followed."""

    task: str
    state: Floats | None
    frame: Image | Mapping[str, Any] | None
    """One camera's image, or a mapping from each camera's name to an image or an array."""
    chunk: Floats
    padded: bool = False
    """Its episode is shorter than a chunk, so the last action is repeated."""

    def images(self) -> dict[str, Image]:
        """By the name of their camera."""
        if self.frame is None:
            return {}
        named: Any = self.frame if is_named(self.frame) else {CAMERA: self.frame}
        return {name: as_image(frame, name) for name, frame in named.items()}


@dataclass(frozen=True)
class Demonstrations:
    moments: Sequence[Moment]
    low: Floats
    high: Floats
    """The bounds of an action."""
    columns: tuple[int, ...] | None = None
    """Those of the state that matter, if not all."""
    joints: tuple[str, ...] = ()
    """The names of an action's values, if they have any."""
    state_name: str = STATE
    """The state's name in LeRobot."""
    other_states: Sequence[Floats] = ()
    """States that the policy may meet and the moments may lack. The state's bins span them too."""
