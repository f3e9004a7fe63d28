"""An environment behind a URL: a rolltree server, or any that speaks OpenEnv's protocol."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from rolltree.chat.replies import Action
from rolltree.datasets import Task
from rolltree.envs import wire
from rolltree.envs.protocol import Observation
from rolltree.errors import InputError, describe

TOKEN_VARIABLE = "ROLLTREE_TOKEN"
MAX_MESSAGE_BYTES = 16 << 20


def bearer(token: str | None = None) -> dict[str, str]:
    token = token or os.environ.get(TOKEN_VARIABLE)
    return {"Authorization": f"Bearer {token}"} if token else {}


def remote_factory(url: str, options: Mapping[str, Any]) -> Callable[[], Any]:
    url = url.rstrip("/").removesuffix("/ws")
    url = "http" + url.removeprefix("ws") if url.startswith("ws") else url
    try:
        with httpx.Client(base_url=url, headers=bearer(), timeout=10) as http:
            about, schema = (
                http.get(p).raise_for_status().json() for p in ("/metadata", "/schema")
            )
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401
        cause = f"it wants a token in {TOKEN_VARIABLE}" if refused else describe(error)[:200]
        raise InputError(f"env.name: no environment answers at {url}: {cause}") from error
    socket = "ws" + url.removeprefix("http") + "/ws"
    if "rolltree" not in about:
        return partial(OpenEnvEnvironment, socket, options, schema.get("action", {}))
    kind = ScriptedServedEnvironment if about["rolltree"]["expert"] else ServedEnvironment
    return partial(kind, socket, options)


class _Connection:
    """A session lasts as long as its socket, so a lost reply ends the episode, without a retry."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._socket: ClientConnection | None = None

    async def close(self) -> None:
        if self._socket:
            with suppress(ConnectionClosed):
                await self._socket.send('{"type": "close"}')
            await self._socket.close()

    async def _ask(self, kind: str, data: Any) -> Any:
        self._socket = self._socket or await connect(
            self._url, additional_headers=bearer(), max_size=MAX_MESSAGE_BYTES, compression=None
        )
        # A full server says so and hangs up, perhaps before we have spoken.
        with suppress(ConnectionClosed):
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        reply = json.loads(await self._socket.recv())
        if reply["type"] == "error":
            wrong = kind == "reset" and reply["data"].get("code") == "VALIDATION_ERROR"
            raise (InputError if wrong else RuntimeError)(
                f"{self._url}: {reply['data']['message']}"
            )
        return reply["data"]


class ServedEnvironment(_Connection):
    async def reset(self, seed: int, task: Task | None) -> Observation:
        request: dict[str, Any] = {"seed": seed, "config": self._options}
        if task:
            messages = [{**m, "content": wire.content_to_json(m["content"])} for m in task.messages]
            request["task"] = {"messages": messages, "answer": task.answer, "columns": task.columns}
        result = await self._ask("reset", request)
        self.tools, self.system_prompt = result["tools"], result["system_prompt"]
        self.hidden_fields, self.lookalikes = result["hidden_fields"], result["lookalikes"]
        return wire.observation_from_json(result)

    async def step(self, action: Action) -> Observation:
        return wire.observation_from_json(await self._ask("step", wire.action_to_json(action)))

    async def abandon(self) -> dict[str, float]:
        return await self._ask("abandon", {})


class ScriptedServedEnvironment(ServedEnvironment):
    async def expert(self) -> Action:
        return wire.action_from_json(await self._ask("expert", {}))


class OpenEnvEnvironment(_Connection):
    """Its MCP tools are the tools. Without any, there is one, `act`, that takes its action."""

    def __init__(self, url: str, options: Mapping[str, Any], action: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        properties = {k: v for k, v in action.get("properties", {}).items() if k != "metadata"}
        parameters = {**action, "properties": properties}
        self._act = {"name": "act", "description": "Take an action.", "parameters": parameters}

    async def reset(self, seed: int, task: Task | None) -> Observation:
        columns = task.columns if task else {}
        result = await self._ask("reset", {**columns, **self._options, "seed": seed})
        listing = await self._ask("mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        self.tools = [
            {
                "name": tool["name"],
                "description": tool.get("description") or "",
                "parameters": tool.get("inputSchema") or tool.get("input_schema") or {},
            }
            for tool in (listing.get("result") or {}).get("tools", ())
        ] or [self._act]
        return Observation(_text(result) or ("" if task else "Begin."))

    async def step(self, action: Action) -> Observation:
        if isinstance(action, str):
            return Observation(terminated=True)
        plain = self.tools[0] is self._act
        result = await self._ask("step", action.arguments if plain else wire.action_to_json(action))
        rewards = {} if result.get("reward") is None else {"reward": result["reward"]}
        return Observation(_text(result), rewards, terminated=bool(result.get("done")))


def _text(result: Mapping[str, Any]) -> str:
    """What an OpenEnv observation shows. Its metadata is not for the model."""
    match result["observation"]:
        case {"tool_name": _, "error": {"message": message}}:
            return f"Error: {message}"
        case {"tool_name": _, "result": {"content": list(parts)}}:
            return "\n".join(part.get("text", "") for part in parts)
        case {"tool_name": _, "result": value}:
            shown = {"result": value}
        case observation:
            shown = {k: v for k, v in observation.items() if k != "metadata" and v is not None}
    if len(shown) == 1 and isinstance(only := next(iter(shown.values())), str):
        return only
    return json.dumps(shown, ensure_ascii=False) if shown else ""
