"""Adaptive sampling's state in a checkpoint: `adaptive.json`, and the kept episodes beside it."""

import json
from dataclasses import astuple
from pathlib import Path

from rolltree.episodes import EpisodeStore
from rolltree.errors import InputError, describe
from rolltree.rollout.adaptive import AdaptiveState, Estimate, OpenTask

FORMAT_VERSION = 2
_SINCE_VERSION_1 = {"failed_share": 0.0, "solved": []}


def write_state(state: AdaptiveState, checkpoint: Path) -> None:
    if kept := [*(task.kept for task in state.open.values()), *state.solved.values()]:
        EpisodeStore(checkpoint / "kept").append(kept, 0)
    stored = vars(state) | {
        "format_version": FORMAT_VERSION,
        "open": {key: vars(task) | {"kept": True} for key, task in state.open.items()},
        "estimates": {key: astuple(estimate) for key, estimate in state.estimates.items()},
        "solved": list(state.solved),
    }
    (checkpoint / "adaptive.json").write_text(json.dumps(stored), encoding="utf-8")


def read_state(checkpoint: Path) -> AdaptiveState:
    if not (path := checkpoint / "adaptive.json").exists():
        return AdaptiveState()
    try:
        stored = _SINCE_VERSION_1 | json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError("its format is newer than this release. Upgrade rolltree.")
        # Version 1 also listed failed tasks, with no episode, to try once more.
        tasks = {key: task for key, task in stored["open"].items() if task["kept"]}
        episodes = list(EpisodeStore(checkpoint / "kept"))
        if len(episodes) != (expected := len(tasks) + len(stored["solved"])):
            raise InputError(f"kept/ has {len(episodes)} episodes, and not {expected}.")
        kept = iter(episodes)
        return AdaptiveState(
            open={key: OpenTask(**task | {"kept": next(kept)}) for key, task in tasks.items()},
            estimates={key: Estimate(*values) for key, values in stored["estimates"].items()},
            solved_share=stored["solved_share"],
            unrepeatable=tuple(stored["unrepeatable"]),
            failed_share=stored["failed_share"],
            solved=dict(zip(stored["solved"], kept, strict=True)),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: cannot load it: {describe(error)}") from error
