"""Tool schemas from typed functions, and checking a call against them."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jsonschema
import pydantic

from rolltree.chat.replies import ToolCall, ToolSchema
from rolltree.errors import InputError, describe


def tool_schemas(tools: Any) -> tuple[ToolSchema, ...]:
    if tools in (None, "", "[]"):
        return ()
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise InputError(f"tools must be a list of functions or schemas, not {tools!r:.80}.")
    return tuple(map(tool_schema, tools))


def tool_schema(tool: Any) -> ToolSchema:
    if callable(tool):
        return _function_schema(getattr(tool, "__func__", tool), inspect.ismethod(tool))
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool is a function, or a schema with a name, not {tool!r:.80}.")
    if problem := _fault_in(json.dumps(function.get("parameters", {}), default=str)):
        raise InputError(f"tool {function['name']}: its parameters are no JSON schema: {problem}")
    return tool if "function" in tool else {"type": "function", "function": dict(function)}


@lru_cache(maxsize=1024)
def _fault_in(parameters: str) -> str | None:
    try:
        jsonschema.Draft202012Validator.check_schema(json.loads(parameters))
    except jsonschema.SchemaError as error:
        return error.message
    return None


def objection(call: ToolCall, tools: Sequence[ToolSchema]) -> str | None:
    """What is wrong with a call, in words for the model."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if call.name not in functions:
        return f"Error: there is no tool {call.name}. The tools are {', '.join(functions)}."
    validator = _validator(json.dumps(functions[call.name].get("parameters", {}), default=str))
    if error := jsonschema.exceptions.best_match(validator.iter_errors(dict(call.arguments))):
        place = "".join(f"{part}: " for part in error.absolute_path)
        return f"Error in the arguments of {call.name}: {place}{error.message[:300]}."
    return None


@lru_cache(maxsize=1024)
def _validator(parameters: str) -> jsonschema.Draft202012Validator:
    rules = {"additionalProperties": False, **json.loads(parameters)}
    return jsonschema.Draft202012Validator(_with_nulls(rules))


@lru_cache(maxsize=1024)
def _function_schema(function: Callable[..., Any], is_method: bool) -> ToolSchema:
    from transformers.utils import chat_template_utils as utils

    if is_method:
        function = function.__get__(object())
    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException):
        # transformers wants every argument described, and knows only simple types.
        parameters = _parameters_by_pydantic(function)
    about = (inspect.getdoc(function) or "").partition("\nArgs:")[0].strip()
    described = {"name": function.__name__, "description": about, "parameters": parameters}
    return {"type": "function", "function": described}


def _parameters_by_pydantic(function: Any) -> dict[str, Any]:
    try:
        schema = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        cause = describe(error).split(". ")[0]
        raise InputError(f"tool {function.__name__}: its types have no schema: {cause}") from error
    for parameter in schema.get("properties", {}).values():
        parameter.pop("title", None)
    return schema


def _with_nulls(schema: Any) -> Any:
    """transformers marks optional values with OpenAPI's `nullable`, which JSON Schema lacks."""
    if isinstance(schema, list):
        return [_with_nulls(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    rules = {key: _with_nulls(value) for key, value in schema.items()}
    return {"if": {"type": "null"}, "else": rules} if schema.get("nullable") is True else rules
