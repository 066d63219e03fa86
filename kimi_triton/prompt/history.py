"""Repairs to tidy messages, made in place before a template sees them."""

from collections import deque
from typing import Any

# Where a continued message stops. Like the markers' guard it is a lone surrogate, so no request holds one.
CUT = "\udffe"

Messages = list[dict[str, Any]]


def call_id(name: str, number: int) -> str:
    """Kimi's prompt shows a function's name nowhere but in this id."""
    return f"functions.{name}:{number}"


def renumber_calls(messages: Messages) -> None:
    """Number the calls over the conversation, and point each result at its call.

    Clients reuse ids. A result belongs to the latest turn that has its id, and within that turn equal ids are
    answered in order. A result that cites no call is left as it is.
    """
    renamed: dict[str, deque[str]] = {}
    count = 0
    for message in messages:
        this_turn: dict[str, deque[str]] = {}
        for call in message.get("tool_calls", ()):
            old, call["id"] = call["id"], call_id(call["function"]["name"], count)
            this_turn.setdefault(old, deque()).append(call["id"])
            count += 1
        renamed.update(this_turn)
        if message["role"] == "tool" and (ids := renamed.get(message["tool_call_id"])):
            message["tool_call_id"] = ids.popleft() if len(ids) > 1 else ids[0]


def lift_inline_reasoning(messages: Messages) -> None:
    """Move `<think>...</think>` from old replies' content to their reasoning.

    Qwen3's template does this itself, but cannot find the markers once they are guarded.
    """
    for message in messages:
        content = message["content"]
        if message["role"] == "assistant" and "reasoning_content" not in message and "</think>" in content:
            reasoning = content.partition("</think>")[0].rpartition("<think>")[2].strip("\n")
            message["content"] = content.rpartition("</think>")[2].lstrip("\n")
            message["reasoning"] = message["reasoning_content"] = reasoning


def mark_cut(message: dict[str, Any], may_think: bool, is_kimi: bool) -> None:
    """Put CUT where the model is to take over: after the content, or in the reasoning if there is no content."""
    content = message["content"]
    if may_think and not content:
        message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + CUT
    message["content"] = content + (CUT if isinstance(content, str) else [{"type": "text", "text": CUT}])
    if is_kimi:
        # A turn without a call counts as finished, and loses its reasoning and all before it. This one is cut off.
        message["tool_calls"] = [{"id": "", "type": "function", "function": {"name": "", "arguments": ""}}]
