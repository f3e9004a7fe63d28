"""One episode for the page, as the model saw it."""

import base64
import io
from itertools import islice
from typing import Any

from rolltree.episodes import Episode, Image, Session
from rolltree.episodes.record import text_of
from rolltree.errors import InputError
from rolltree.viewer.words import Words

_IMAGE_SIDE = 768
_FIELDS = ("episode_id", "group_id", "reward", "reward_parts", "success", "finish_reason", "error")


def describe_episode(episode: Episode, words: Words) -> dict[str, Any]:
    images = {span.image for s in episode.sessions for span in s.spans if span.image}
    return {name: getattr(episode, name) for name in _FIELDS} | {
        "counts": episode.counts,
        "readable": words.tokenizer(episode.tokenizer) is not None,
        "sessions": [_session(s, episode.tokenizer, words) for s in episode.sessions],
        "images": {image.digest: _data_uri(image) for image in images},
        "chunks": _chunks(episode, words),
    }


def _session(session: Session, fingerprint: str, words: Words) -> dict[str, Any]:
    pieces = iter(words.pieces(fingerprint, session.token_ids))
    spans = [
        {
            "origin": span.origin,
            "ids": span.tokens,
            "texts": list(islice(pieces, len(span.tokens))),
            "logprobs": span.logprobs and [round(value, 4) for value in span.logprobs],
            "choices": span.sampling
            and span.sampling.allowed
            and [*map(len, span.sampling.allowed)],
            "image": span.image and span.image.digest,
        }
        for span in session.spans
    ]
    calls = [call["function"] for m in session.messages for call in m.get("tool_calls", ())]
    return {"spans": spans, "calls": calls, "memory": session.memory, "summary": session.is_summary}


def _chunks(episode: Episode, words: Words) -> list[Any] | None:
    """For a robot, each turn's (T, D) actions, or None where it wrote no valid chunk."""
    if (robot := words.robot) is None:
        return None

    def read(reply: str) -> Any:
        try:
            return robot.read(reply).round(4).tolist()
        except InputError:
            return None

    return [read(text_of(m["content"])) for m in episode.messages if m["role"] == "assistant"]


def _data_uri(image: Image) -> str:
    pixels, encoded = image.pixels(), io.BytesIO()
    pixels.thumbnail((_IMAGE_SIDE, _IMAGE_SIDE))
    pixels.save(encoded, "WEBP", quality=90)
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()
