"""Starting a server."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import uvicorn

from rolltree.envs.config import EnvConfig
from rolltree.envs.remote import MAX_MESSAGE_BYTES, TOKEN_VARIABLE
from rolltree.errors import InputError, RunError
from rolltree.rollout.config import RolloutConfig
from rolltree.server.app import build_app
from rolltree.server.sessions import Sessions

log = logging.getLogger(__name__)


class Served(Protocol):
    """The parts of a `rolltree.Config` that a server reads."""

    @property
    def env(self) -> EnvConfig: ...
    @property
    def rollout(self) -> RolloutConfig: ...


def serve(config: Served, *, port: int = 8000, **options: Any) -> None:
    """Serve the config's environment until interrupted. The options are those of `serving`."""
    _allow_many_sockets()
    with serving(config, port=port, **options) as url, suppress(KeyboardInterrupt):
        log.info(f"Serving {config.env.name} at {url}")
        threading.Event().wait()


@contextmanager
def serving(
    config: Served,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    max_sessions: int = 1024,
    idle_seconds: float = 600,
    token: str | None = None,
) -> Iterator[str]:
    """Serve the config's environment from a thread. Yields its URL, once it answers."""
    token = token or os.environ.get(TOKEN_VARIABLE)
    if not token and not _is_loopback(host):
        raise InputError(f"to serve on {host}, set a secret in {TOKEN_VARIABLE} for the clients.")
    sessions = Sessions(config.env, config.rollout.tool_seconds, max_sessions, idle_seconds)
    settings = uvicorn.Config(
        build_app(sessions, token),
        log_level="warning",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=2,
    )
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


def _allow_many_sockets() -> None:
    """The usual limit on open files is below the default limit on sessions."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if most == resource.RLIM_INFINITY else min(most, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, wanted), most))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
