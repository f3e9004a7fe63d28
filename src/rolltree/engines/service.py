"""JSON over HTTP, with a key from the environment and bounded retries."""

import base64
import logging
import os
import random
import threading
import time
from typing import Any

import httpx

from rolltree.engines.config import EndpointConfig, VllmConfig
from rolltree.episodes.image import Image
from rolltree.errors import InputError, RunError, describe

log = logging.getLogger(__name__)

_BUSY = (408, 429, 502, 503, 504)
_INTERNAL_ERRORS = 3
_LONGEST_PAUSE = 8.0
_CONNECT_SECONDS = 10


class ServiceError(RunError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Service:
    """Calls block, and may come from any thread. So no event loop owns the connections."""

    def __init__(self, url: str, section: str, config: VllmConfig | EndpointConfig) -> None:
        self.url, self._patience = url, config.retry_seconds
        self._key = os.environ.get(config.key_variable or "", "").strip()
        # The name is not repeated here, as it may be a key that was given by mistake.
        if config.key_variable and not (self._key.isascii() and self._key.split() == [self._key]):
            raise InputError(
                f"{section}.key_variable: the environment variable that it names holds no key."
            )
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(config.request_seconds, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )
        self._quiet_until = 0.0
        self.abandoned = threading.Event()
        """Set it when nobody waits for answers any more, to end the retries."""

    def ask(self, path: str, body: Any = None) -> Any:
        """POST `body`, or GET without one. A server that is down or busy is asked again."""
        deadline, pause, internal = None, 0.25, 0
        while True:
            try:
                return self.ask_once(path, body)
            except ServiceError as error:
                internal += error.status == 500
                if error.status not in (None, 500, *_BUSY) or internal == _INTERNAL_ERRORS:
                    raise
                if self.abandoned.is_set():
                    raise
                now = time.monotonic()
                deadline = deadline or now + self._patience
                if now >= deadline:
                    message = f"{error} Gave up after {self._patience:g} s."
                    raise ServiceError(message, error.status) from error
                if now > self._quiet_until:
                    self._quiet_until = deadline
                    log.warning(f"{error} Trying again for up to {self._patience:g} s.")
            self.abandoned.wait(min(pause * random.SystemRandom().uniform(1, 1.5), deadline - now))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def ask_once(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        method, url = "GET" if body is None else "POST", self.url + path
        try:
            timeout = seconds or self._client.timeout
            response = self._client.request(method, url, json=body, timeout=timeout)
        except httpx.HTTPError as error:
            raise ServiceError(f"{url}: no answer ({self._shown(describe(error))}).") from error
        try:
            reply = response.json()
        except ValueError:
            reply = response.text
        if response.is_success:
            return reply
        for field in ("error", "detail", "message"):
            reply = reply.get(field, reply) if isinstance(reply, dict) else reply
        status = response.status_code
        raise ServiceError(f"{url}: status {status}: {self._shown(str(reply))}.", status)

    def _shown(self, text: str) -> str:
        """Errors are stored with episodes, and some servers quote the key that they refuse."""
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.split())[:400].rstrip(".")


def data_url(image: Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(image.png).decode()}"
