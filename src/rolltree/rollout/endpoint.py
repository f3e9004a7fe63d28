"""Turns taken by a model behind an OpenAI-compatible chat API."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

from rolltree._util.usercode import call
from rolltree.chat.calls import call_from, read_lines
from rolltree.chat.plain import as_parts, with_builtin_tools
from rolltree.chat.replies import (
    MalformedCall,
    Reply,
    ToolCall,
    ToolSchema,
    mask_tags_in_calls,
    split_reasoning,
    unmask_tags,
)
from rolltree.engines.chat_api import ChatApi
from rolltree.engines.config import EndpointConfig
from rolltree.envs.hosting import EnvironmentFailed
from rolltree.episodes.record import Message, Origin, Span, images_in, text_of
from rolltree.errors import InputError, describe
from rolltree.rollout.samplers import TurnInput
from rolltree.serving.client import ServerError

log = logging.getLogger(__name__)

_UNPARSED_ARGUMENTS = "not_a_json_object"
# Where servers put a turn's reasoning or its signature. Several refuse a call that comes back
# without it. Other fields of a reply stay out, as strict servers refuse those.
_REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "thinking_blocks",
    "extra_content",
)

_OwnTurn = tuple[Reply, Message]
"""A turn as it reads in the run's own tokens, and the message in which it came."""


class EndpointSampler:
    """The API deals in text, so each reply is written down in the tokens of the run's own model."""

    def __init__(self, config: EndpointConfig, temperature: float) -> None:
        """Asks for one short reply, so that a wrong URL, key or name shows at once."""
        self._config, self._temperature = config, temperature
        self._api = ChatApi(config, "a chat endpoint")
        self._turns: dict[str, list[_OwnTurn]] = {}
        self._warn_once = cache(log.warning)
        try:
            self._complete([{"role": "user", "content": "Say hello."}], (), 16, 0, ())
        except EnvironmentFailed as error:
            raise InputError(str(error)) from error

    @contextmanager
    def keep_cache(self, episode_id: str) -> Iterator[None]:
        try:
            yield
        finally:
            self._turns.pop(episode_id, None)

    async def act(self, turn_input: TurnInput) -> tuple[Span, ...]:
        transcript, most = turn_input.transcript, turn_input.max_new_tokens
        earlier = self._turns.setdefault(turn_input.episode_id, [])
        messages, tools = transcript.session.messages, transcript.tools
        reply, came, cut = await call(
            self._complete, messages, tools, most, turn_input.seed, earlier
        )
        if cut:
            self._warn_once(
                "The endpoint cut a reply at its limit, which reasoning counts against too. "
                "Raise rollout.max_new_tokens, if that is not meant."
            )
        # Servers hold back an unfinished call. That is a cut turn too, and a turn needs a token.
        tokens = self._tokenize(reply, turn_input, cut=cut) or transcript.chat.codec.encode(" ")
        if tools and self._config.tool_format == "native":
            as_read = transcript.chat.read(tokens, transcript.text, tools)
            came = json.loads(_valid_unicode(json.dumps(came, ensure_ascii=False)))
            earlier.append((as_read, came))
        return (Span(Origin.RETOKENIZED, tokens),)

    def _tokenize(self, reply: Reply, turn_input: TurnInput, *, cut: bool) -> tuple[int, ...]:
        """The endpoint has applied `max_new_tokens` in its own tokens, so only the window cuts."""
        chat = turn_input.transcript.chat
        room = max(turn_input.max_new_tokens, turn_input.free_tokens)
        tokens = chat.write(reply.message())
        # The results of calls need room as well.
        if reply.reasoning and len(tokens) > max(
            turn_input.max_new_tokens, room // 2 if reply.calls else room
        ):
            self._warn_once(
                "The endpoint's reasoning does not fit the window, and is left out of the stored "
                "turn. To keep it, raise context.max_tokens."
            )
            tokens = chat.write(replace(reply, reasoning="").message())
        return tokens[: min(room, len(tokens) - cut)]

    def _complete(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        max_tokens: int,
        seed: int,
        earlier: Sequence[_OwnTurn],
    ) -> tuple[Reply, Message, bool]:
        """The reply, the message in which it came, and whether it was cut."""
        conversation: dict[str, Any] = {}
        if self._config.tool_format == "builtin":
            messages = with_builtin_tools(messages, tools)
        elif tools:
            conversation["tools"] = list(tools)
        conversation["messages"] = _restore_own_turns(list(_api_messages(messages)), earlier)
        settings = dict(max_tokens=max_tokens, seed=seed % 2**31, temperature=self._temperature)
        try:
            message, cut = self._api.complete(conversation, **settings)
            return self._read(message, tools), message, cut
        except ServerError as error:
            raise EnvironmentFailed(f"endpoint: {error}") from error
        except (LookupError, TypeError, AttributeError) as error:
            cause = f"{self._config.url} gave no chat completion ({describe(error)})"
            raise EnvironmentFailed(f"endpoint: {cause}") from error

    def _read(self, message: Message, tools: Sequence[ToolSchema]) -> Reply:
        text = _valid_unicode(text_of(message.get("content")))
        reasoning = _valid_unicode(_reasoning(message))
        calls = [_call(entry["function"]) for entry in message.get("tool_calls") or ()]
        if in_text := tools and self._config.tool_format == "builtin":
            text = mask_tags_in_calls(text, "", lambda _, rest: read_lines(rest, tools)[1])
        inline, text = split_reasoning(text, "")
        with suppress(MalformedCall):
            text, calls = read_lines(text, tools) if in_text else (text, calls)
        reply = Reply(text, tuple(calls), reasoning or inline)
        return unmask_tags(reply) if in_text else reply


def _reasoning(message: Message) -> str:
    # Mistral sends it as parts of the content.
    parts = as_parts(message.get("content") or "")
    thoughts = "".join(text_of(part["thinking"]) for part in parts if part["type"] == "thinking")
    return message.get("reasoning_content") or message.get("reasoning") or thoughts


def _restore_own_turns(sent: list[Message], earlier: Sequence[_OwnTurn]) -> list[Message]:
    """Give the endpoint's own turns their reasoning and their calls' ids back."""
    # From the end, as a condensed session has lost its first turns, and a task may show examples.
    said, ids = [message for message in sent if message["role"] == "assistant"], {}
    for message, (reply, came) in zip(reversed(said), reversed(earlier), strict=False):
        calls = message.get("tool_calls", [])
        if (message["content"], len(calls)) != (reply.text, len(reply.calls)):
            break
        message |= {key: came[key] for key in _REASONING_FIELDS if came.get(key) is not None}
        if len(calls) == len(came.get("tool_calls") or ()):
            message["content"] = came.get("content") or message["content"]
            for entry, original in zip(calls, came.get("tool_calls") or (), strict=True):
                ids[entry["id"]] = original.get("id") or entry["id"]
                # Servers parse the arguments in a request, and refuse it if they are broken.
                broken = _UNPARSED_ARGUMENTS in _call(original["function"]).arguments
                own = ("index", "function") if broken else ("index",)
                entry |= {key: value for key, value in original.items() if value and key not in own}
    for message in sent:
        if message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message["tool_call_id"]]
    return sent


def _valid_unicode(text: str) -> str:
    """JSON can spell half a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _call(function: Mapping[str, Any]) -> ToolCall:
    try:
        return call_from(function)
    except MalformedCall:
        # No tool has this parameter, so the model is told that its arguments were wrong.
        arguments = {_UNPARSED_ARGUMENTS: _valid_unicode(str(function.get("arguments")))}
        return ToolCall(str(function["name"]), arguments)


def _api_messages(messages: Sequence[Message]) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        neighbours = list(run)
        for message in neighbours:
            content = text_of(message["content"]) if is_result else message["content"]
            sent = {"role": message["role"], "content": _content(content)}
            if is_result:
                sent["tool_call_id"] = message["tool_call_id"]
            for entry in message.get("tool_calls", ()):
                arguments = json.dumps(entry["function"]["arguments"], ensure_ascii=False)
                function = {**entry["function"], "arguments": arguments}
                sent.setdefault("tool_calls", []).append({**entry, "function": function})
            yield sent
        # The API takes images from the user alone, and nothing between the results of one turn.
        if is_result and (images := list(images_in(neighbours))):
            parts = [{"type": "image", "image": image} for image in images]
            yield {"role": "user", "content": _content(parts)}


def _content(content: str | list[dict[str, Any]]) -> Any:
    parts = as_parts(content)
    if all(part["type"] == "text" for part in parts):
        return text_of(content)
    return [
        {"type": "image_url", "image_url": {"url": part["image"].data_url}}
        if part["type"] == "image"
        else part
        for part in parts
    ]
