"""A robot's states and actions as tokens that were added to a model's vocabulary."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image

from rolltree._util.files import write_text
from rolltree.actions import ActionDecodeError, ActionTokenizer, ChunkTokenizer, load_tokenizer
from rolltree.actions.chunks import Floats, Ints
from rolltree.chat.template import Chat
from rolltree.datasets import load_image
from rolltree.datasets.robot.cameras import short_name
from rolltree.datasets.table import quoted
from rolltree.datasets.video import as_frame
from rolltree.episodes.record import Image
from rolltree.errors import InputError, describe

FILE = "robot.json"
VERSION = 2
# LeRobot's names for a robot's only camera, and for its state.
CAMERA, STATE = "observation.image", "observation.state"

_ACTION_TOKEN = re.compile(r"<\|a(\d{1,5})\|>")
_MARGIN = 0.1
_OWN_POSITIONS = 6


@dataclass(frozen=True)
class StateBins:
    """Equal bins for some columns of a state. The first and last mean "below" and "above"."""

    size: int
    columns: list[int]
    low: list[float]
    high: list[float]
    bins: int

    @classmethod
    def fit(cls, states: Floats, columns: Sequence[int], bins: int) -> Self:
        """Columns that never change are left out."""
        low, high = states.min(0), states.max(0)
        kept = [column for column in columns if high[column] - low[column] > 1e-6]
        margin = _MARGIN * (high - low)
        return cls(
            len(low), kept, (low - margin)[kept].tolist(), (high + margin)[kept].tolist(), bins
        )

    def tokens(self) -> list[list[str]]:
        return [[_state_token(column, n) for n in range(self.bins)] for column in self.columns]

    def write(self, state: Any) -> str:
        values = np.asarray(state, dtype=np.float64).ravel()
        if len(values) != self.size:
            raise InputError(f"the state has {len(values)} values; this model reads {self.size}.")
        if not np.isfinite(values := values[self.columns]).all():
            raise InputError(f"the state is not finite: {values}")
        shares = (values - self.low) / np.subtract(self.high, self.low)
        bins = np.clip(np.floor(shares * (self.bins - 2)) + 1, 0, self.bins - 1).astype(int)
        return "".join(map(_state_token, self.columns, bins.tolist()))


def _state_token(column: int, number: int) -> str:
    return f"<|s{column}_{number}|>"


@dataclass(frozen=True)
class RobotCodec:
    """What a model sees of a robot, and what its replies mean. It is saved with the model."""

    chunks: ChunkTokenizer
    states: StateBins | None
    cameras: dict[str, list[int]]
    """Each camera's name, and the height and width of its frames in training, if known."""
    low: list[float]
    high: list[float]
    """The bounds of an action."""
    tasks: list[str]
    """The texts that the model was first trained on."""
    joints: list[str] = field(default_factory=list)
    """The names of an action's values, if known."""
    state_name: str = STATE
    own_positions: int = 0
    """An id of `phrases` means something else at each position. At this many of the first
    positions, which hold the coarse motion, each meaning has a token of its own in the model."""

    @property
    def camera(self) -> bool:
        return bool(self.cameras)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_bytes())
            if (version := saved.pop("format_version")) not in (1, VERSION):
                raise ValueError(f"it has format version {version}. Upgrade rolltree")
            if version == 1:
                saved["cameras"] = {CAMERA: []} if saved.pop("camera") else {}
            states = saved.pop("states")
            return cls(load_tokenizer(path.parent), states and StateBins(**states), **saved)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}: cannot be read: {describe(error)}") from error

    def save(self, folder: Path) -> None:
        self.chunks.save_pretrained(folder)
        names = ("cameras", "low", "high", "tasks", "joints", "state_name", "own_positions")
        saved = {name: getattr(self, name) for name in names}
        saved |= {"format_version": VERSION, "states": self.states and asdict(self.states)}
        write_text(folder / FILE, json.dumps(saved, indent=2) + "\n")

    @cached_property
    def action_tokens(self) -> list[str]:
        return [f"<|a{n}|>" for n in range(self.chunks.vocab_size * (1 + self.own_positions))]

    def show(self, state: Any, frame: Any) -> str | list[dict[str, Any]]:
        """`frame` is an image or an array, or a mapping from each camera's name to one."""
        if (self.states and state is None) or (self.camera and frame is None):
            missing = "a state" if self.states and state is None else "a camera frame"
            raise InputError(f"this model needs {missing} to act on.")
        text = self.states.write(state) if self.states else ""
        if not self.camera:
            return text
        images = [{"type": "image", "image": image} for image in self._images(frame)]
        return [*images, {"type": "text", "text": text}]

    def _images(self, frame: Any) -> list[Image]:
        if not is_named(frame):
            if len(self.cameras) > 1:
                raise InputError(
                    f"this model needs a frame of each of {quoted(self.cameras)}, and got one. "
                    "Give a dict from each camera's name to its frame."
                )
            return [as_image(frame, "frame")]
        given = {short_name(name): name for name in frame}
        if list(self.cameras) == [CAMERA] and len(given) == 1:
            given = {CAMERA: next(iter(frame))}
        for name in self.cameras:
            if short_name(name) not in given:
                raise InputError(f"this model needs the camera {name}, and got {quoted(frame)}.")
        return [as_image(frame[given[short_name(name)]], name) for name in self.cameras]

    def write(self, chunk: Floats) -> str:
        return self._spell(self.chunks.encode(chunk)[0])

    def allowed_next(self, numbers: Sequence[int]) -> Ints:
        """The action tokens that may follow these. Both are indices into `action_tokens`."""
        ids = [number % self.chunks.vocab_size for number in numbers]
        return self.chunks.allowed_next(ids) + self._offset(ids)

    def _offset(self, before: Sequence[int]) -> int:
        """What is added to the id after these, for the number of its token."""
        if not (self.own_positions and isinstance(self.chunks, ActionTokenizer)):
            return 0
        position = self.chunks.position_after(before)
        own = position is not None and position < self.own_positions
        return self.chunks.vocab_size * (1 + (position or 0)) * own

    def numbers(self, ids: Sequence[int]) -> list[int]:
        """From the action tokenizer's ids to indices into `action_tokens`."""
        return [n + self._offset(ids[:at]) for at, n in enumerate(ids)]

    def _spell(self, ids: Sequence[int]) -> str:
        return "".join(self.action_tokens[number] for number in self.numbers(ids))

    def random_reply(self, seed: int) -> str:
        random, ids = np.random.default_rng(seed), list[int]()
        while len(allowed := self.chunks.allowed_next(ids)):
            ids.append(int(random.choice(allowed)))
        return self._spell(ids)

    def read(self, reply: str) -> Floats:
        """The (T, D) chunk that a reply spells, within the bounds."""
        ids = [int(n) % self.chunks.vocab_size for n in _ACTION_TOKEN.findall(reply)]
        if len(self.chunks.allowed_next(ids)) or self._spell(ids) != "".join(reply.split()):
            raise ActionDecodeError(f"the reply is not one whole chunk: {reply[:200]!r}")
        return np.clip(self.chunks.decode([ids])[0], self.low, self.high)


def own_positions_for(chunks: ChunkTokenizer) -> int:
    if not isinstance(chunks, ActionTokenizer):
        return 0
    return min(chunks.time_horizon * chunks.action_dim, _OWN_POSITIONS)


def is_named(frame: Any) -> bool:
    """Hugging Face's {"bytes", "path"} is one image, and any other mapping names cameras."""
    return isinstance(frame, Mapping) and not (frame and {*frame} <= {"bytes", "path"})


def as_image(frame: Any, name: str) -> Image:
    if isinstance(frame, np.ndarray):
        frame = PIL.Image.fromarray(as_frame(frame, name))
    return load_image(frame)


class RobotChat(Chat):
    """The chat of a model that has a `robot.json`: each of its turns is one chunk of actions."""

    def __init__(self, folder: Path, tokenizer: Any, **settings: Any) -> None:
        super().__init__(tokenizer, **settings)
        self.robot = RobotCodec.load(folder / FILE)
        added = tokenizer.get_added_vocab()
        self.grammar: ChunkGrammar = ChunkGrammar(self.robot, added, self.stop_ids[0])

    def random_action(self, seed: int, legal: Any, tools: Any) -> str:
        return self.robot.random_reply(seed)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.robot.save(folder)


class ChunkGrammar:
    """The restriction of a turn to one whole chunk, and then the end of the turn."""

    def __init__(self, codec: RobotCodec, vocabulary: Mapping[str, int], stop_id: int) -> None:
        if missing := [token for token in codec.action_tokens if token not in vocabulary]:
            raise InputError(f"it has a {FILE}, but its tokenizer lacks {missing[0]}.")
        self._codec, self._stop_id = codec, stop_id
        self._ids = np.array([vocabulary[token] for token in codec.action_tokens])
        self._numbers = {token: n for n, token in enumerate(self._ids.tolist())}
        # Every sampled token records its set, and few sets differ.
        self._sets: dict[bytes, tuple[int, ...]] = {b"": (stop_id,)}

    def turn(self, chunk: Floats) -> tuple[int, ...]:
        """The tokens that a model samples to write this chunk."""
        numbers = self._codec.numbers(self._codec.chunks.encode(chunk)[0])
        return (*self._ids[numbers].tolist(), self._stop_id)

    def allowed(self, written: Sequence[int]) -> tuple[int, ...]:
        if written and written[-1] == self._stop_id:
            return ()
        ids = self._ids[self._codec.allowed_next([self._numbers[token] for token in written])]
        if (key := ids.tobytes()) not in self._sets:
            self._sets[key] = tuple(sorted(ids.tolist()))
        return self._sets[key]
