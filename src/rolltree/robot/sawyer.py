"""A Meta-World task that obeys the seed of `reset`, with a camera that needs no screen.

A simulator takes longer to make than many episodes take to play. So each task has one, and an
episode is a snapshot that is loaded into it for each step.
"""

import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import gymnasium
import mujoco
import numpy as np

from rolltree.datasets.splits import seeded
from rolltree.datasets.video import Frame
from rolltree.robot.rendering import cannot_render

# An OpenGL context belongs to one thread, and environments are called from many.
_render_thread = ThreadPoolExecutor(1, "render")
_contexts: dict[tuple[type, int], Any] = {}
_lock = threading.Lock()
_PHYSICS = mujoco.mjtState.mjSTATE_INTEGRATION


class View(NamedTuple):
    """Where a camera looks, in metres, and from where, in degrees and metres."""

    target: tuple[float, float, float]
    azimuth: float
    elevation: float
    distance: float


# Meta-World's own cameras are far off, and most are upside down.
_OVERVIEW = View((0, 0.72, 0.12), 160, -35, 0.9)


class _Snapshot(NamedTuple):
    attributes: dict[str, Any]
    physics: Any
    bodies: Any
    sites: Any
    """A reset moves bodies and sites in the model itself."""

    @classmethod
    def of(cls, world: Any) -> "_Snapshot":
        model = world.model
        mujoco.mj_getState(model, world.data, physics := np.empty(world.physics_size), _PHYSICS)
        return cls(dict(vars(world)), physics, model.body_pos.copy(), model.site_pos.copy())

    def load(self, world: Any) -> None:
        vars(world).update(self.attributes)
        world.model.body_pos, world.model.site_pos = self.bodies, self.sites
        mujoco.mj_setState(world.model, world.data, self.physics, _PHYSICS)


@functools.cache
def _simulator(kind: type) -> tuple[Any, _Snapshot]:
    world = kind()
    # Meta-World's public way is a fixed list of 50 goals, drawn from NumPy's global state.
    world._set_task_called, world._partially_observable = True, False
    world._freeze_rand_vec, world.seeded_rand_vec = False, True
    del world.sawyer_observation_space
    world.observation_space = world.sawyer_observation_space
    world.physics_size = mujoco.mj_stateSize(world.model, _PHYSICS)
    return world, _Snapshot.of(world)


@functools.lru_cache(maxsize=1024)  # A group's episodes have one seed.
def _start(kind: type, seed: int) -> tuple[_Snapshot, Any]:
    world, new = _simulator(kind)
    new.load(world)

    # A reset lets the arm settle twice, and wipes the physics in between. Skip the first time.
    def without_settling() -> None:
        del world._reset_hand
        world._reset_hand(steps=0)

    world.np_random, world._reset_hand = seeded(seed), without_settling
    observation, _ = world.reset()
    return _Snapshot.of(world), observation


class Sawyer(gymnasium.Env[Any, Any]):
    def __init__(self, kind: Any, seed: int, image_size: int | None) -> None:
        self._kind = kind
        with _lock:
            self._world, self._now = world, _ = _simulator(kind)
        self.action_space, self.observation_space = world.action_space, world.observation_space
        self.metadata, self._seed, self._image_size = world.metadata, seed, image_size
        if image_size:
            self.render_mode = "rgb_array"
            _render_thread.submit(_open_gl).result()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        seed = self._seed if seed is None else seed
        with _lock:
            self._now, observation = _start(self._kind, seed)
        self._seed = seed + 1
        return observation.copy(), {}

    def step(self, action: Any) -> Any:
        with _lock:
            self._now.load(self._world)
            result = self._world.step(action)
            self._now = _Snapshot.of(self._world)
        return result

    def render(self, view: View = _OVERVIEW) -> Any:
        if not self._image_size:
            return None
        with _lock:
            self._now.load(self._world)
            return _render_thread.submit(_render, self._world, self._image_size, view).result()


@functools.cache
def _open_gl() -> Any:
    chosen = os.environ.get("MUJOCO_GL") or os.environ.get("DISPLAY")
    try:
        if sys.platform == "linux" and not chosen:
            from mujoco.osmesa import GLContext
        else:
            from mujoco import GLContext
        # It lasts as long as the process, and its destructor fails at the interpreter's shutdown.
        context = type("Lasting", (GLContext,), {"__del__": lambda _: None})(16, 16)
        context.make_current()
    except Exception as error:  # Without its library, PyOpenGL fails with an AttributeError.
        raise cannot_render(error) from error
    return context


def _render(world: Any, size: int, view: View) -> Frame:
    model = world.model
    # Uploading a task's meshes and textures costs ten frames.
    if (key := (type(world), size)) not in _contexts:
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        try:
            _contexts[key] = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except mujoco.FatalError as error:
            raise cannot_render(error) from error
    camera = mujoco.MjvCamera()
    camera.lookat[:] = view.target
    camera.azimuth, camera.elevation, camera.distance = view.azimuth, view.elevation, view.distance
    scene = mujoco.MjvScene(model, model.ngeom + model.nsite + 100)
    for effect in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE"):
        scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{effect}")] = False
    # A snapshot has the joints, and not the places that follow from them.
    mujoco.mj_kinematics(model, world.data)
    everything = mujoco.mjtCatBit.mjCAT_ALL
    mujoco.mjv_updateScene(model, world.data, mujoco.MjvOption(), None, camera, everything, scene)
    pixels, viewport = np.empty((size, size, 3), np.uint8), mujoco.MjrRect(0, 0, size, size)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, _contexts[key])
    mujoco.mjr_render(viewport, scene, _contexts[key])
    mujoco.mjr_readPixels(pixels, None, viewport, _contexts[key])
    return pixels[::-1].copy()
