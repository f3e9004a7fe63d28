import json
from typing import Literal

import pydantic
import tiny
from hypothesis import given
from hypothesis import strategies as st

from rolltree.chat.replies import Reply, ToolCall
from rolltree.chat.template import Chat
from rolltree.envs.tools import objection, tool_schema


class Point(pydantic.BaseModel):
    x: int


def move(to: Point, speed: Literal["slow", "fast"] = "slow"):
    """Move there."""


def test_a_typed_function_needs_no_described_arguments():
    tools = [tool_schema(move)]
    assert tools[0]["function"]["description"] == "Move there."
    assert objection(ToolCall("move", {"to": {"x": 1}}), tools) is None
    assert "to: x:" in objection(ToolCall("move", {"to": {"x": "a"}}), tools)
    assert "'slow', 'fast'" in objection(ToolCall("move", {"to": {"x": 1}, "speed": 3}), tools)


CHAT = Chat(tiny.tokenizer())
texts = st.text() | st.sampled_from(["<|im_end|>", 'move {"a": 1}\nmove', "\ufdd0\ufdd1"])
values = st.recursive(texts | st.integers() | st.none(), st.lists, max_leaves=4)


@given(st.lists(st.dictionaries(texts, values, max_size=3), min_size=1, max_size=3))
def test_calls_in_the_built_in_format_come_back_as_written(arguments):
    calls = tuple(ToolCall("move", each) for each in arguments)
    tokens = CHAT.write(Reply("Here goes.", calls).message())
    assert [token for token in tokens if token in CHAT.stop_ids] == [tokens[-1]]
    reply = CHAT.read(tokens, "", [tool_schema(move)])
    assert (reply.text, json.dumps([c.arguments for c in reply.calls])) == (
        "Here goes.",
        json.dumps(arguments),
    )


@given(texts)
def test_escaped_text_comes_back_whole_without_control_tokens(text):
    ids = CHAT.codec.encode(CHAT.codec.escape(text))
    assert CHAT.codec.decode(ids) == text
    assert all(token >= len(tiny.SPECIAL) for token in ids)
