"""Episodes played ahead of their step."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any

from rolltree.recipes.playing import Groups


class Ahead:
    """Plays steps in a thread of its own, where they go on while the main thread trains."""

    def __init__(self) -> None:
        self._steps: dict[int, concurrent.futures.Future[Groups]] = {}
        self._closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        started: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()

        async def serve() -> None:
            started.set_result(asyncio.get_running_loop())
            await asyncio.wrap_future(self._closed)

        self._thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self._thread.start()
        self._loop = started.result()

    def __contains__(self, step: int) -> bool:
        return step in self._steps

    def start(self, step: int, playing: Coroutine[Any, Any, Groups]) -> None:
        self._steps[step] = asyncio.run_coroutine_threadsafe(playing, self._loop)

    async def take(self, step: int) -> Groups:
        return await asyncio.wrap_future(self._steps.pop(step))

    def close(self) -> None:
        """Cancels the episodes under way, and waits for their environments to close."""
        self._closed.set_result(None)
        self._thread.join()
