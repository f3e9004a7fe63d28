"""From a task's name to a Gymnasium environment, and to the script that solves it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolltree._util.usercode import load_object
from rolltree.errors import InputError, describe, did_you_mean
from rolltree.robot.rendering import cannot_render

# The gripper, and the positions of the hand, two objects and the goal: no rotations or history.
METAWORLD_COLUMNS = (*range(7), 11, 12, 13, 36, 37, 38)

# Making a simulator costs more than an episode in it.
_idle: defaultdict[tuple[Any, int | None], list[Any]] = defaultdict(list)
MAX_IMAGE_SIZE = 2048


def is_metaworld(task: Any) -> bool:
    return isinstance(task, str) and bool(re.fullmatch(r"[a-z-]+-v3", task))


def borrow(task: Any, image_size: int | None) -> Any:
    try:
        return _idle[task, image_size].pop()
    except IndexError:
        return _make(task, image_size)


def give_back(simulator: Any, task: Any, image_size: int | None) -> None:
    _idle[task, image_size].append(simulator)


def expert_for(task: Any, spec: Any) -> Callable[[Any], Any]:
    if spec:
        return load_object(spec)
    if is_metaworld(task):
        return metaworld_expert(task)
    raise InputError(
        f"env.expert: {task} has no scripted policy. Give file.py:function, "
        "from an observation to an action."
    )


def _make(task: Any, image_size: int | None) -> Any:
    if is_metaworld(task):
        return make_metaworld(task, 0, image_size=image_size)
    try:
        import gymnasium
    except ImportError as error:
        raise InputError('robots need the robot extra: pip install ".[robot]"') from error
    options: dict[str, Any] = {"render_mode": "rgb_array"} if image_size else {}
    try:
        own = callable(task) or ".py:" in task
        made = load_object(task)(**options) if own else gymnasium.make(task, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"env.task: cannot make {task}: {describe(error)}") from error
    actions = made.action_space
    if not isinstance(actions, gymnasium.spaces.Box) or len(actions.shape) != 1:
        raise InputError(f"env.task: {task} acts in {actions}, and not in a Box of one axis.")
    if not actions.is_bounded():
        raise InputError(f"env.task: the actions of {task} have no bounds: {actions}.")
    return made


def make_metaworld(task: str, seed: int, *, image_size: int | None = None) -> Any:
    """A Gymnasium environment for a task such as "reach-v3", with the goal in its observation.

    The goal and the objects' places depend only on the seed of `reset`; `seed` stands in until
    one is given. With `image_size`, `render()` gives a square RGB frame, from any thread.
    """
    kind = _known(task, _metaworld().ALL_V3_ENVIRONMENTS)
    if image_size is not None and not 16 <= image_size <= MAX_IMAGE_SIZE:
        raise InputError(f"A frame's side is 16 to {MAX_IMAGE_SIZE:,} pixels, not {image_size}.")
    from rolltree.robot.sawyer import Sawyer

    return Sawyer(kind, seed, image_size)


def metaworld_expert(task: str) -> Callable[[NDArray[Any]], NDArray[np.float32]]:
    """The task's script, from an observation to an action within the bounds."""
    policy = _known(task, _metaworld().policies.ENV_POLICY_MAP)()
    # The scripts overshoot the bounds by design, and warn each time.
    warnings.filterwarnings("ignore", r"Constant\(s\) may be too high", module="metaworld")

    def act(observation: NDArray[Any]) -> NDArray[np.float32]:
        # Some scripts write into the observation.
        action = policy.get_action(np.array(observation, np.float64))
        return np.clip(action, -1, 1).astype(np.float32)

    return act


def _known(task: str, tasks: dict[str, Any]) -> Any:
    if task not in tasks:
        hint = did_you_mean(task, tasks) or " Its tasks have names such as reach-v3 and push-v3."
        raise InputError(f"Meta-World has no task named {task!r}.{hint}")
    return tasks[task]


def _metaworld() -> Any:
    try:
        import metaworld.policies
    except ModuleNotFoundError as error:
        raise InputError('Meta-World needs the robot extra: pip install ".[robot]"') from error
    except Exception as error:  # MuJoCo loads the OpenGL library that MUJOCO_GL names on import.
        raise cannot_render(error) from error
    return metaworld
