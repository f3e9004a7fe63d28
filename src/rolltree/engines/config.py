from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from rolltree._util.settings import MAY_CHANGE, Section


def _checked(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL such as http://localhost:8000/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("a URL is stored with the run, so it may hold no password and no query")
    return url.rstrip("/")


def _listed(value: Any) -> Any:
    return [url.strip() for url in value.split(",")] if isinstance(value, str) else value


_Url = Annotated[str, AfterValidator(_checked)]


class VllmConfig(Section):
    urls: Annotated[list[_Url], BeforeValidator(_listed), MAY_CHANGE] = Field(default=[])
    """vLLM servers to sample from, as a list or with commas. Without any, the trainer samples."""
    colocate: Annotated[bool | str, MAY_CHANGE] = False
    """Start vLLM on the trainer's GPU, from this virtual environment or Python. `true` is
    rolltree's own. Each gives up its memory while the other works."""
    ahead: int = Field(default=0, ge=0, le=64)
    """GRPO: sample this many steps ahead of training, with weights that are as many steps old."""
    key_variable: Annotated[str | None, MAY_CHANGE] = None
    """The environment variable that holds the servers' API key."""
    tolerance: Annotated[float, MAY_CHANGE] = Field(default=0.1, gt=0)
    """The most by which a server's log-probabilities may differ at the start, on average."""
    request_seconds: Annotated[float, MAY_CHANGE] = Field(default=1800, gt=0)
    """The time for one request."""
    retry_seconds: Annotated[float, MAY_CHANGE] = Field(default=300, ge=0)
    """How long to go on trying a server that is down. The run then stops, with a checkpoint."""

    @property
    def in_use(self) -> bool:
        return bool(self.urls or self.colocate)


class EndpointConfig(Section):
    url: Annotated[_Url | None, MAY_CHANGE] = None
    """An OpenAI-compatible API, up to but without `/chat/completions`."""
    model: str | None = None
    """The model's name there."""
    key_variable: Annotated[str | None, MAY_CHANGE] = None
    """The environment variable that holds the API key. Without one, no key is sent."""
    tool_format: Literal["native", "builtin"] = "native"
    """Send tools in the API's `tools` field, or list them in the system prompt."""
    options: dict[str, Any] = Field(default={})
    """Further fields of each request, such as `reasoning_effort`."""
    omit: list[Literal["max_tokens", "seed", "temperature"]] = Field(default=[])
    """Which of `max_tokens`, `seed` and `temperature` to leave out of requests."""
    max_concurrent: Annotated[int, MAY_CHANGE] = Field(default=16, ge=1)
    """Requests under way at once, for each process and use."""
    request_seconds: Annotated[float, MAY_CHANGE] = Field(default=300, gt=0)
    """The time for one request."""
    retry_seconds: Annotated[float, MAY_CHANGE] = Field(default=60, ge=0)
    """How long to go on trying a request. Its episode then fails, and is counted."""
