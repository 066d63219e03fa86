"""A conversation in OpenAI's shape, and the one tidy form of it that templates see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kimi_triton.errors import RequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")
_KIND_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class ChatPrompt:
    """Messages and tools are in the shapes of OpenAI's chat completions."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # `preserve_thinking`, for one
    thinking: bool | None = None  # None leaves it to `template_kwargs`, and then to the template
    continue_final_message: bool = False  # as does `partial: true` on that message
    add_generation_prompt: bool = True  # has no bearing on a message that is continued


@dataclass(frozen=True)
class ImagePart:
    url: str
    where: str  # its place in the request, for error messages


def _expect(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise RequestError(f"{where} must be {_KIND_NAMES[kind]}.", where)
    return value


def tidy_messages(messages: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], list[ImagePart]]:
    """Check the messages and lift out their images, in order.

    Null fields are dropped, since templates print them as "None". Content without an image becomes one
    string, since many templates take nothing else.
    """
    if not messages:
        raise RequestError("messages must hold at least one message.", "messages")
    images: list[ImagePart] = []
    return [_tidy_message(each, f"messages[{n}]", images) for n, each in enumerate(messages)], images


def _tidy_message(message: Mapping[str, Any], where: str, images: list[ImagePart]) -> dict[str, Any]:
    given = {key: value for key, value in _expect(message, dict, where).items() if value is not None}
    role = _expect(given.get("role"), str, f"{where}.role")
    if role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    for key in ("partial", "function_call", "audio"):
        if given.get(key):
            raise RequestError(f"{where}.{key} is not supported.", f"{where}.{key}")
    tidy = {key: _expect(given[key], str, f"{where}.{key}") for key in _TEXT_FIELDS if key in given}
    tidy |= {"role": _ROLES[role], "content": _tidy_content(given.get("content", ""), where, images)}
    if role == "tool":
        _expect(given.get("tool_call_id"), str, f"{where}.tool_call_id")
    if role != "assistant" and "content" not in message:
        raise RequestError(f"{where}.content is missing.", f"{where}.content")
    # Clients and templates each know one of the two names.
    reasoning = tidy.pop("reasoning", None) or tidy.get("reasoning_content")
    if reasoning:
        tidy |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := _expect(given.get("tool_calls", []), list, f"{where}.tool_calls"):
        tidy["tool_calls"] = [_tidy_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return tidy


def _tidy_content(content: Any, message: str, images: list[ImagePart]) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{message}.content must be a string or a list of parts.", f"{message}.content")
    parts = []
    for index, part in enumerate(content):
        where = f"{message}.content[{index}]"
        kind = _expect(_expect(part, dict, where).get("type"), str, f"{where}.type")
        if kind == "text":
            parts.append({"type": "text", "text": _expect(part.get("text"), str, f"{where}.text")})
        elif kind == "image_url":
            source = part.get("image_url")
            url = source.get("url") if isinstance(source, dict) else source
            images.append(ImagePart(_expect(url, str, f"{where}.image_url.url"), where))
            parts.append({"type": "image"})
        else:
            raise RequestError(
                f"{where} has type {kind!r}; the supported ones are text and image_url.", where
            )
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _tidy_call(call: Any, where: str) -> dict[str, Any]:
    function = _expect(_expect(call, dict, where).get("function"), dict, f"{where}.function")
    name = _expect(function.get("name"), str, f"{where}.function.name")
    return {
        "id": _expect(call.get("id"), str, f"{where}.id"),
        "type": "function",
        "function": {"name": name, "arguments": function.get("arguments") or "{}"},
    }


def check_tools(tools: Sequence[Mapping[str, Any]]) -> None:
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        if _expect(tool, dict, where).get("type") != "function":
            raise RequestError(f'{where}.type must be "function".', f"{where}.type")
        function = _expect(tool.get("function"), dict, f"{where}.function")
        _expect(function.get("name"), str, f"{where}.function.name")
        if function.get("strict"):
            message = f"{where}.function.strict is not supported: arguments are not held to the schema."
            raise RequestError(message, f"{where}.function.strict")
