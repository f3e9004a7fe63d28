"""Loads rolltree's server and OpenEnv's on loopback, with one trivial environment and one client.

make peers && python benchmarks/server.py
"""

import asyncio
import json
import resource
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from websockets.asyncio.client import connect

from rolltree.envs import Observation

ROOT = Path(__file__).parents[1]
OURS = [sys.executable, "-m", "rolltree", "serve", "qa", "--port", "0"]
OURS += ["--set", f"env.name={__file__}:Adding"]
OPENENV = [ROOT / ".venv-openenv/bin/python", ROOT / "tests/server/openenv_peer.py"]


class Adding:
    tools = ({"name": "add", "parameters": {"properties": {"n": {"type": "integer"}}}},)

    async def reset(self, seed, task):
        self.total = 0
        return Observation("Add things up.")

    async def step(self, action):
        self.total += action.arguments["n"]
        return Observation(f"The total is {self.total}.", {"added": action.arguments["n"]})


def our_action(n):
    return {"type": "call_tool", "tool_name": "add", "arguments": {"n": n}}


@contextmanager
def started(command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            url = next(line for line in server.stdout if "http://" in line).split()[-1]
            yield url.replace("http", "ws") + "/ws"
        finally:
            server.kill()


async def steps_a_second(url, action, sessions, steps):
    """Each session adds a number of its own, and checks every total that it gets back."""

    async def play(socket, n):
        message = json.dumps({"type": "step", "data": action(n)})
        for step in range(1, steps + 1):
            await socket.send(message)
            assert f"The total is {n * step}." in await socket.recv()

    async with AsyncExitStack() as stack:
        sockets = [
            await stack.enter_async_context(connect(url, compression=None)) for _ in range(sessions)
        ]
        for socket in sockets:
            await socket.send('{"type": "reset", "data": {}}')
            await socket.recv()
        began = time.perf_counter()
        await asyncio.gather(*(play(socket, n) for n, socket in enumerate(sockets, 1)))
        return sessions * steps / (time.perf_counter() - began)


def median_rate(url, action):
    return statistics.median(asyncio.run(steps_a_second(url, action, 32, 150)) for _ in range(3))


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most), most))
    with started(OURS) as url:
        ours = median_rate(url, our_action)
        crowded = asyncio.run(steps_a_second(url, our_action, 1000, 5))
    print(f"rolltree, 1,000 sessions, every reply right: {crowded:,.0f} steps/s")
    print(f"rolltree, 32 sessions: {ours:,.0f} steps/s")
    for kind in ("plain", "async"):
        with started([*OPENENV, kind]) as url:
            theirs = median_rate(url, lambda n: {"n": n})
        print(
            f"OpenEnv, 32 sessions, {kind} step: {theirs:,.0f} steps/s; ratio {ours / theirs:.2f}"
        )


if __name__ == "__main__":
    main()
