"""A conversation in OpenAI's shape, and the one tidy form of it that templates see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kimi_triton.errors import RequestError
from kimi_triton.prompt.media import PART_TYPES, MediaPart, read_part

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")
_KIND_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}


@dataclass(frozen=True)
class ChatPrompt:
    """Messages and tools are in the shapes of OpenAI's chat completions."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # `preserve_thinking`, for one
    thinking: bool | None = None  # None leaves it to `template_kwargs`, and then to the template
    continue_final_message: bool = False  # as does `partial: true` on that message
    add_generation_prompt: bool = True  # has no bearing on a message that is continued
    media_io_kwargs: Mapping[str, Any] | None = None  # how its videos are sampled: {"video": {"fps": 1}}


def _expect(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise RequestError(f"{where} must be {_KIND_NAMES[kind]}.", where)
    return value


def tidy_messages(messages: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], list[MediaPart]]:
    """Check the messages and lift out their images and videos, in order. Any role may have them.

    Null fields are dropped, since templates print them as "None". Content without media becomes one
    string, since many templates take nothing else.
    """
    if not messages:
        raise RequestError("messages must hold at least one message.", "messages")
    media: list[MediaPart] = []
    return [_tidy_message(each, f"messages[{n}]", media) for n, each in enumerate(messages)], media


def is_continued(chat: ChatPrompt) -> bool:
    """Whether the model is to go on with the last message. The messages must have passed `tidy_messages`."""
    last = len(chat.messages) - 1
    for index, message in enumerate(chat.messages):
        where = f"messages[{index}].partial"
        if message.get("partial") is not None and _expect(message["partial"], bool, where) and index < last:
            raise RequestError(f"{where} is set, and only the last message can be continued.", where)
    final = chat.messages[last]
    continued = bool(chat.continue_final_message or final.get("partial"))
    if continued and (final["role"] != "assistant" or final.get("tool_calls")):
        raise RequestError(
            "Only an assistant message without tool calls can be continued.", f"messages[{last}]"
        )
    return continued


def _tidy_message(message: Mapping[str, Any], where: str, media: list[MediaPart]) -> dict[str, Any]:
    given = {key: value for key, value in _expect(message, dict, where).items() if value is not None}
    role = _expect(given.get("role"), str, f"{where}.role")
    if role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    for key in ("function_call", "audio"):
        if given.get(key):
            raise RequestError(f"{where}.{key} is not supported.", f"{where}.{key}")
    tidy = {key: _expect(given[key], str, f"{where}.{key}") for key in _TEXT_FIELDS if key in given}
    tidy |= {"role": _ROLES[role], "content": _tidy_content(given.get("content", ""), where, media)}
    if role == "tool":
        _expect(given.get("tool_call_id"), str, f"{where}.tool_call_id")
    if role != "assistant" and "content" not in message:
        raise RequestError(f"{where}.content is missing.", f"{where}.content")
    # Clients and templates each know one of the two names.
    reasoning = tidy.pop("reasoning", None) or tidy.get("reasoning_content")
    if reasoning:
        tidy |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := _expect(given.get("tool_calls", []), list, f"{where}.tool_calls"):
        if role != "assistant":
            raise RequestError(f"{where} has tool_calls, and is not the assistant's.", f"{where}.tool_calls")
        tidy["tool_calls"] = [_tidy_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return tidy


def _tidy_content(content: Any, message: str, media: list[MediaPart]) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{message}.content must be a string or a list of parts.", f"{message}.content")
    parts = []
    for index, part in enumerate(content):
        where = f"{message}.content[{index}]"
        kind = _expect(_expect(part, dict, where).get("type"), str, f"{where}.type")
        if kind in ("text", "refusal"):
            parts.append({"type": "text", "text": _expect(part.get(kind), str, f"{where}.{kind}")})
        elif kind in PART_TYPES:
            media.append(read_part(part, where))
            parts.append({"type": media[-1].kind})
        else:
            supported = ", ".join(("text", *PART_TYPES))
            raise RequestError(f"{where} has type {kind!r}; the supported ones are {supported}.", where)
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _tidy_call(call: Any, where: str) -> dict[str, Any]:
    """The arguments are never parsed: a model that once wrote bad JSON must be able to read the complaint."""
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
        name = _expect(function.get("name"), str, f"{where}.function.name")
        if not name or name != name.strip() or not name.isprintable():  # a reply could not give it back
            message = f"{where}.function.name must be printable, not empty, and have no space at either end."
            raise RequestError(message, f"{where}.function.name")
        for key, kind in (("description", str), ("parameters", dict), ("strict", bool)):
            if function.get(key) is not None:
                _expect(function[key], kind, f"{where}.function.{key}")
