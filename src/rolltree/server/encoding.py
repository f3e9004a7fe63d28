"""JSON in and out."""

import json
from collections.abc import Mapping
from typing import Any

from rolltree.server.sessions import Refusal


def decode(text: str | bytes) -> dict[str, Any]:
    try:
        value = _DECODER.decode(
            (text if isinstance(text, str) else text.decode("utf-8-sig")) or "{}"
        )
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"not valid JSON: {error}", "INVALID_JSON") from error
    if not isinstance(value, dict):
        raise Refusal(400, "expected a JSON object", "INVALID_JSON")
    return value


def encode(value: Any) -> str:
    return _ENCODER.encode(value)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


_ENCODER, _DECODER = json.JSONEncoder(default=_plain), json.JSONDecoder(parse_constant=_refuse)
