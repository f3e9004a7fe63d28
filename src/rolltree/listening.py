"""An ASGI application on a port, from a thread."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from rolltree.errors import InputError, RunError


@contextmanager
def listening(app: Any, host: str, port: int, **options: Any) -> Iterator[str]:
    """Yields the URL, once it answers. `options` are uvicorn's."""
    settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2, **options)
    server, (listener, url) = uvicorn.Server(settings), _listen(host, port)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise RunError("the server did not start.")
            time.sleep(0.005)
        yield url
    finally:
        server.should_exit = True
        thread.join(10)
        listener.close()


def _listen(host: str, port: int) -> tuple[socket.socket, str]:
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{name}:{listener.getsockname()[1]}"
