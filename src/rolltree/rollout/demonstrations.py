"""A finished conversation as the episode of a model that had said it."""

from collections.abc import Sequence

from rolltree.chat.calls import call_from
from rolltree.chat.replies import MalformedCall, Reply, ToolSchema, split_reasoning
from rolltree.chat.template import Chat
from rolltree.chat.transcript import Transcript
from rolltree.episodes.record import Episode, FinishReason, Message, Origin, Span, text_of
from rolltree.errors import InputError


def demonstrate(
    chat: Chat,
    name: str,
    prompt: Sequence[Message],
    completion: Sequence[Message],
    tools: Sequence[ToolSchema] = (),
) -> Episode:
    """Every assistant message of `completion` is demonstrated, and nothing of `prompt`."""
    messages = [_canonical(message) for message in (*prompt, *completion)]
    turns = [i for i in range(len(prompt), len(messages)) if messages[i]["role"] == "assistant"]
    if not turns or turns[0] == 0:
        raise InputError("a conversation needs a prompt, and an assistant message after it.")
    sessions = []
    transcript = Transcript.start(chat, messages[: turns[0]], tools)
    for at, following in zip(turns, [*turns[1:], None], strict=True):
        turn = [Span(Origin.DEMONSTRATED, chat.write(messages[at]))]
        longer = following and transcript.extend(turn, messages[at], messages[at + 1 : following])
        if not longer:
            sessions.append(transcript.close(turn, messages[at]))
        if following:
            transcript = longer or Transcript.start(chat, messages[:following], tools)
    return Episode(
        name,
        name,
        tuple(sessions),
        None,
        FinishReason.TERMINATED,
        messages=tuple(messages),
        tools=tuple(tools),
        builtin_tools=not chat.native_tools,
        tokenizer=chat.codec.fingerprint,
    )


def _canonical(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    entries = message.get("tool_calls") or ()
    try:
        calls = tuple(call_from(entry.get("function", entry)) for entry in entries)
    except (MalformedCall, AttributeError) as error:
        raise InputError(f"a tool call cannot be read: {error}") from error
    inline, text = split_reasoning(text_of(message.get("content")), "")
    canonical = Reply(text, calls, message.get("reasoning_content") or inline).message()
    for entry, given in zip(canonical.get("tool_calls", ()), entries, strict=True):
        entry["id"] = given.get("id") or entry["id"]
    return canonical
