"""Runs an environment away from the model's thread, within a time limit, and checks its replies."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import PIL.Image

from rolltree._util.usercode import call, locate
from rolltree.chat.replies import Action, ToolCall, ToolSchema
from rolltree.datasets import Task, load_image
from rolltree.envs.protocol import EnvFactory, Observation
from rolltree.envs.tools import tool_schemas
from rolltree.episodes.record import Image
from rolltree.errors import InputError, RunError

_GRACE_SECONDS = 2
_CLOSE_SECONDS_WHEN_STOPPING = 8
_LARGEST_REWARD = 1e30
_slow_to_close: dict[type, bool] = {}
"""Classes whose `close` has timed out, and whether it blocked the event loop."""


class EnvironmentFailed(Exception):
    """The episode is lost. The run is not."""


class EnvironmentTimedOut(EnvironmentFailed):
    pass


class EventLoopBlocked(EnvironmentTimedOut):
    """The call that blocked the loop may be another episode's."""


class HostedEnvironment:
    def __init__(self, factory: EnvFactory, seconds: float) -> None:
        self._factory, self._seconds = factory, seconds
        self._env: Any = None
        self.tools: tuple[ToolSchema, ...] = ()
        self.system_prompt: str | None = None
        self.reads_reasoning = False
        self.reply_format: str | None = None
        self.max_turns: int | None = None
        self.max_new_tokens: int | None = None

    async def reset(self, seed: int, task: Task | None) -> Observation:
        async def start() -> Observation:
            self._env = await call(self._factory)
            return _checked(await call(self._env.reset, seed, task))

        observation = await self.within_limit("reset", start)
        self.tools = tool_schemas(getattr(self._env, "tools", None))
        self.system_prompt = getattr(self._env, "system_prompt", None)
        self.reads_reasoning = getattr(self._env, "reads_reasoning", False)
        self.reply_format = getattr(self._env, "reply_format", None)
        self.max_turns = getattr(self._env, "max_turns", None)
        self.max_new_tokens = getattr(self._env, "max_new_tokens", None)
        return observation

    async def step(self, action: Action) -> Observation:
        async def step() -> Observation:
            return _checked(await self._env.step(action))

        return await self.within_limit(
            action.name if isinstance(action, ToolCall) else "step", step
        )

    async def abandon(self) -> dict[str, float]:
        async def settle() -> dict[str, float]:
            return _rewards(await call(self._env.abandon))

        return await self.within_limit("abandon", settle) if hasattr(self._env, "abandon") else {}

    async def expert(self) -> Action:
        if not hasattr(self._env, "expert"):
            raise InputError("the environment has no scripted policy: it has no expert method.")

        async def ask() -> Action:
            return _action(await call(self._env.expert))

        return await self.within_limit("expert", ask)

    def declared(self, name: str) -> list[Any]:
        return list(getattr(self._env, name, ()))

    async def close(self) -> None:
        """Once a class's `close` has run past its limit, no later one is waited for."""
        if not hasattr(self._env, "close"):
            return
        if (kind := type(self._env)) in _slow_to_close:
            if _slow_to_close[kind]:
                threading.Thread(target=self._close_in_own_loop, daemon=True).start()
            else:
                asyncio.run_coroutine_threadsafe(call(self._env.close), _shared_loop())
            return
        if (task := asyncio.current_task()) and task.cancelling():
            self._seconds = min(self._seconds, _CLOSE_SECONDS_WHEN_STOPPING)
            await call(leave_blocked_loop)
        try:
            await self.within_limit("close", self._env.close)
        except EnvironmentTimedOut as error:
            blocked = not isinstance(error.__cause__, TimeoutError)
            _slow_to_close[kind] = blocked or _slow_to_close.get(kind, False)
            raise

    def _close_in_own_loop(self) -> None:
        asyncio.run(call(self._env.close))

    async def within_limit(self, name: str, function: Callable[[], Any]) -> Any:
        late = f"{name} took more than {self._seconds:g} s"
        # Whoever takes this first runs the call, so that it cannot be applied twice.
        claim = threading.Lock()

        async def limited() -> Any:
            if not claim.acquire(blocking=False):
                return None
            try:
                async with asyncio.timeout(self._seconds) as limit:
                    began, result = time.monotonic(), await call(function)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if limit.expired():
                    raise EnvironmentTimedOut(late) from error
                stopping = (task := asyncio.current_task()) and task.cancelling()
                if stopping and isinstance(error, asyncio.CancelledError):
                    raise
                if name == "reset" and isinstance(error, InputError | EnvironmentFailed):
                    raise
                raise EnvironmentFailed(f"{name}: {locate(error)}") from error
            # An `async def` that blocks gives the limit no chance to fire.
            if time.monotonic() - began > self._seconds:
                raise EnvironmentTimedOut(late)
            return result

        loop = _shared_loop()
        outcome = asyncio.run_coroutine_threadsafe(limited(), loop)
        waiting = asyncio.wrap_future(outcome)
        try:
            await asyncio.wait([waiting], timeout=self._seconds + _GRACE_SECONDS)
            if outcome.done():
                return await waiting
        finally:
            waiting.cancel()
        # The limit itself did not fire, so some `async def` blocks the loop. Leave that loop.
        if loop is _shared_loop():
            _shared_loop.cache_clear()
        if claim.acquire(blocking=False):
            # What blocked that loop may be another `close`, and this one would block the next.
            again = self._close_in_own_loop if name == "close" else function
            return await self.within_limit(name, again)
        raise EventLoopBlocked(f"{late}, and an async def was blocking the event loop")


def leave_blocked_loop() -> None:
    """If an `async def` blocks the environments' loop, let later calls run in a new one."""
    answered = threading.Event()
    _shared_loop().call_soon_threadsafe(answered.set)
    if not answered.wait(_GRACE_SECONDS):
        _shared_loop.cache_clear()


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """One loop for all environments and all steps, as users' async clients are bound to one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="environments", daemon=True).start()
    return loop


def _checked(observation: object) -> Observation:
    if not isinstance(observation, Observation):
        raise RunError(f"expected an Observation, got {type(observation).__name__}")
    legal = observation.legal_actions
    return replace(
        observation,
        legal_actions=None if legal is None else [_action(action) for action in legal],
        info=dict(observation.info or {}),
        content=_content("" if observation.content is None else observation.content),
        reward_breakdown=_rewards(observation.reward_breakdown),
        success=None if observation.success is None else bool(observation.success),
    )


def _action(action: object) -> Action:
    if not isinstance(action, ToolCall | str):
        raise RunError(f"an action is a ToolCall or text, not {action!r}")
    return action


def _rewards(parts: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(parts, Mapping):
        raise RunError(f'a reward has named parts, such as {{"correct": 1.0}}; got {parts!r}')
    for name, value in parts.items():
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise RunError(f"the reward {name} is {value!r}")
        if abs(value) > _LARGEST_REWARD:
            raise RunError(f"the reward {name} is {value:.3g}, past the limit of 1e30. Scale it")
    return {str(name): float(value) for name, value in parts.items()}


def _content(value: Any) -> str | list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str) for item in items):
        return _text("".join(items))
    if not any(map(_is_part, items)):
        return _text(value)
    return [_part(item) for item in items]


def _is_part(item: Any) -> bool:
    if isinstance(item, Mapping):
        return item.get("type") in ("text", "image") and item["type"] in item
    return isinstance(item, Image | PIL.Image.Image)


def _part(item: Any) -> dict[str, Any]:
    if not _is_part(item):
        return {"type": "text", "text": _text(item)}
    if not isinstance(item, Mapping):
        return {"type": "image", "image": load_image(item)}
    kind = item["type"]
    return {"type": kind, kind: (load_image if kind == "image" else _text)(item[kind])}


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()
