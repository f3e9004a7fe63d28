"""JSON in and out."""

import json
from collections.abc import Mapping
from typing import Any

from rolltree.server.sessions import Refusal


def decode(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}", parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"not valid JSON: {error}", "INVALID_JSON") from error
    if not isinstance(value, dict):
        raise Refusal(400, "expected a JSON object", "INVALID_JSON")
    return value


def encode(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
