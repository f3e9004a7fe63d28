"""Runs a class written for TRL's `environment_factory` as an environment."""

import inspect
from collections.abc import Callable
from typing import Any

from rolltree.chat.replies import Action
from rolltree.datasets import Task
from rolltree.envs.grading import Grader
from rolltree.envs.protocol import Observation
from rolltree.envs.usercode import call
from rolltree.errors import describe

_NO_PROMPT = [{"role": "user", "content": ""}]


class TrlClassEnvironment:
    """As in TRL: public methods are tools, a turn without a call ends the episode, a tool's
    exception is shown to the model, and instances are used again."""

    def __init__(self, make: Callable[[], Any], idle: list[Any], grader: Grader | None) -> None:
        self._idle, self._grader = idle, grader
        try:
            self._instance = idle.pop()
        except IndexError:
            self._instance = make()
        members = inspect.getmembers(type(self._instance), inspect.isfunction)
        names = [n for n, _ in members if n not in ("reset", "get_reward") and n[0] != "_"]
        self.tools = [getattr(self._instance, name) for name in names]
        self._task = Task(_NO_PROMPT, None, {"prompt": _NO_PROMPT}, "")

    async def reset(self, seed: int, task: Task | None) -> Observation:
        self._task = task or self._task
        columns = dict(self._task.columns)
        parameters = inspect.signature(self._instance.reset).parameters
        if "seed" in parameters:
            columns.setdefault("seed", seed)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            columns = {name: value for name, value in columns.items() if name in parameters}
        return Observation(await call(self._instance.reset, **columns) or "")

    async def step(self, action: Action) -> Observation:
        if isinstance(action, str):
            return Observation(reward_breakdown=await self._settle(action), terminated=True)
        try:
            result = await call(getattr(self._instance, action.name), **action.arguments)
            texts = isinstance(result, list) and all(isinstance(item, str) for item in result)
            return Observation(str(result) if result is None or texts else result)
        except Exception as error:
            return Observation(f"Error: {describe(error)}", info={"tool_error": True})

    async def abandon(self) -> dict[str, float]:
        return await self._settle("")

    async def _settle(self, completion: str) -> dict[str, float]:
        parts, task = {}, self._task
        if hasattr(self._instance, "get_reward"):
            parts["get_reward"] = await call(self._instance.get_reward)
        if self._grader:
            columns = {**task.columns, "environments": self._instance}
            parts |= await self._grader(task.messages, completion, task.answer, columns)
        # Only now: an instance whose call failed or is still running must not serve again.
        self._idle.append(self._instance)
        return parts
