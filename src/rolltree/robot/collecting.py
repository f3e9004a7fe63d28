"""The demonstrations of all parts of a mixture, as those of one robot."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from rolltree._util.files import write_text
from rolltree._util.usercode import locate
from rolltree.actions.chunks import Ints
from rolltree.config import Config
from rolltree.datasets.robot.cameras import short_name
from rolltree.envs.registry import environment_factory
from rolltree.errors import InputError, RolltreeError
from rolltree.progress import Progress
from rolltree.robot.demonstrations import Demonstrations
from rolltree.rollout.tasks import naming_part

log = logging.getLogger(__name__)

_MOST_REPEATED = 10_000_000

Parts = Mapping[str, Demonstrations]


def collect(config: Config, horizon: int, progress: Progress) -> Parts:
    robot, parts = config.robot, dict[str, Demonstrations]()
    progress.begin("Collecting demonstrations", robot.demonstrations * len(config.environments))
    for name, part in config.environments.items():
        with naming_part(name):
            env: Any = environment_factory(part.env)()
            try:
                demos = env.demonstrate(
                    robot.demonstrations, horizon, robot.noise, config.seed, progress.advance
                )
            except RolltreeError:
                raise
            except Exception as error:  # The simulator and the script may be the user's.
                raise InputError(f"env.task or env.expert failed: {locate(error)}") from error
            if not demos.moments:
                raise InputError("the demonstrations are empty: none has a step of the script.")
            _check_fits(demos, parts)
            parts[name] = demos
    return parts


def _check_fits(demos: Demonstrations, others: Parts) -> None:
    for name, other in others.items():
        if _body(demos) != _body(other):
            raise InputError(
                f"it has {_body(demos)}, and mixture.{name} has {_body(other)}. "
                "The tasks of one policy must agree in these."
            )
        if (task := demos.moments[0].task) == other.moments[0].task:
            log.warning(
                f"mixture.{name} and another part both have the instruction {task!r:.60}, so the "
                "model cannot tell them apart by it. If they differ, set their env.instruction."
            )


def _body(demos: Demonstrations) -> str:
    state, cameras = demos.moments[0].state, sorted(map(short_name, demos.moments[0].images()))
    return (
        f"{len(demos.low)} action values, {0 if state is None else len(state)} state values and "
        + (f"the cameras {', '.join(cameras)}" if cameras else "no camera")
    )


def as_recorded(parts: Parts, record: Path) -> tuple[Parts, str]:
    """A resumed run collects its demonstrations again. Returns them with their hash."""
    if not record.exists():
        write_text(record, _fingerprint(parts))
    stored = record.read_text(encoding="utf-8")
    if _fingerprint(parts) == stored:
        return parts, stored
    # Earlier releases dropped short episodes, and fitted the run's tokenizer without them.
    whole = {
        name: replace(demos, moments=[moment for moment in demos.moments if not moment.padded])
        for name, demos in parts.items()
    }
    if _fingerprint(whole) != stored:
        raise InputError(f"cannot resume {record.parent}: the demonstrations have changed.")
    log.warning(
        "This run began without the episodes that are shorter than robot.horizon, and goes on "
        "without them. A new run trains on them too."
    )
    return whole, stored


def _fingerprint(parts: Parts) -> str:
    digest = hashlib.sha256()
    for moment in (moment for demos in parts.values() for moment in demos.moments):
        digest.update(moment.chunk.tobytes())
    return digest.hexdigest()


def joined(parts: Sequence[Demonstrations]) -> Demonstrations:
    columns = [demos.columns or () for demos in parts]
    return replace(
        next((demos for demos in parts if demos.joints), parts[0]),
        moments=[moment for demos in parts for moment in demos.moments],
        low=np.min([demos.low for demos in parts], 0),
        high=np.max([demos.high for demos in parts], 0),
        columns=tuple(chain(*columns)) if all(columns) else None,
        other_states=[state for demos in parts for state in demos.other_states],
    )


def by_weight(sizes: Sequence[int], weights: Sequence[float]) -> Ints:
    """Indices of the joined moments, repeated so that each part has its weight's share."""
    shares = np.divide(weights, sum(weights))
    total = min(max(sizes / shares), max(sum(sizes), _MOST_REPEATED))
    counts, starts = np.rint(total * shares).astype(int).clip(1), np.cumsum([0, *sizes[:-1]])
    parts = zip(starts, sizes, counts, strict=True)
    return np.concatenate([start + np.arange(n) * size // n for start, size, n in parts])
