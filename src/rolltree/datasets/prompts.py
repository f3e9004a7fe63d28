"""A row's prompt and images, as chat messages."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from rolltree.datasets.images import unwrap
from rolltree.datasets.table import quoted
from rolltree.errors import InputError

Message = dict[str, Any]
Part = dict[str, Any]

MAX_IMAGES = 1000
_ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_MARKER = re.compile("(<image>)")


def to_messages(
    prompt: Any, images: list[Any], load: Callable[[Any], Any], *, markers: bool
) -> list[Message]:
    """Put each of `images`, through `load`, at its marker, or else before the first question.

    Without `markers`, "<image>" is ordinary text.
    """
    if isinstance(prompt, int | float) and not isinstance(prompt, bool):
        prompt = str(prompt)
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, Mapping):
        prompt = [prompt]
    if not isinstance(prompt, list | tuple):
        raise InputError(f"a prompt must be text or a list of messages, not {quoted([prompt])}.")
    messages = [_message(message, number, markers) for number, message in enumerate(prompt, 1)]
    slots = _image_parts(messages)
    empty = [part for part in slots if part["image"] is None]
    if len(slots) - len(empty) + len(images) > MAX_IMAGES:
        raise InputError(f"a prompt may have up to {MAX_IMAGES:,} images.")
    if images and not empty:
        asker = next((message for message in messages if message["role"] == "user"), None)
        if asker is None:
            raise InputError("the row has images, but no user message to put them in.")
        empty = [{"type": "image", "image": None} for _ in images]
        asker["content"][:0] = empty
    if len(empty) != len(images):
        raise InputError(
            f"the prompt has places for {len(empty)} image(s), but the row has {len(images)}."
        )
    for part, image in zip(empty, images, strict=True):
        part["image"] = image
    for part in _image_parts(messages):
        part["image"] = load(part["image"])
    for message in messages:
        if all(part["type"] == "text" for part in message["content"]):
            message["content"] = "".join(part["text"] for part in message["content"])
    return messages


def _image_parts(messages: list[Message]) -> list[Part]:
    return [part for message in messages for part in message["content"] if part["type"] == "image"]


def _message(message: Any, number: int, markers: bool) -> Message:
    if not isinstance(message, Mapping) or "role" not in message:
        raise InputError(
            f'message {number} must look like {{"role": "user", "content": "..."}}; '
            f"found {quoted([message])}."
        )
    role = str(message["role"]).strip().lower()
    if role not in _ROLES:
        raise InputError(
            f"message {number} has the role {quoted([message['role']])}. "
            f"Use one of {', '.join(_ROLES)}."
        )
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise InputError(f"message {number} has no content.")
    items = content if isinstance(content, list | tuple) else [] if content is None else [content]
    parts = [part for item in items for part in _parts(item, number, markers)]
    # Arrow gives every message the keys of all the others, filled with nulls.
    extras = {key: value for key, value in message.items() if value is not None}
    return {**extras, "role": role, "content": parts}


def _parts(item: Any, number: int, markers: bool) -> list[Part]:
    if isinstance(item, Mapping):
        if item.get("type") in _IMAGE_TYPES:
            return [{"type": "image", "image": None if unwrap(item)[0] is None else item}]
        if item.get("type") not in ("text", "input_text", "output_text"):
            raise InputError(
                f"message {number} has a part of type {quoted([item.get('type')])}. "
                "Only text and image are understood."
            )
        item = item.get("text")
    if not isinstance(item, str):
        raise InputError(f"message {number} has {quoted([item])} where text should be.")
    return [
        {"type": "image", "image": None} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(_MARKER.split(item) if markers else [item])
        if piece
    ]
