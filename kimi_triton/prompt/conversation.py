"""The text of a prompt: repaired history, declarations and the thinking switch, put through the template."""

from typing import Any

from kimi_triton.errors import RequestError
from kimi_triton.prompt import history
from kimi_triton.prompt.chat import ChatPrompt, check_tools, is_continued
from kimi_triton.prompt.declarations import declare_functions, sort_keys
from kimi_triton.prompt.markers import MarkerGuard
from kimi_triton.prompt.template import ChatTemplate
from kimi_triton.prompt.thinking import CLOSE, OPEN, SWITCHES
from kimi_triton.prompt.tokenizer import Tokenizer


def write_conversation(
    chat: ChatPrompt,
    messages: history.Messages,
    template: ChatTemplate,
    tokenizer: Tokenizer,
    guard: MarkerGuard,
) -> str:
    """`messages` are the chat's, tidied. The request's own text comes back guarded, for `guard.encode`."""
    is_kimi = "<|tool_call_argument_begin|>" in tokenizer.markers
    options = _template_options(chat)
    may_think = options.get("thinking", True)
    if is_kimi:
        history.renumber_calls(messages)
    if template.lifts_reasoning:
        history.lift_inline_reasoning(messages)
    variables = guard.protect({"messages": messages, **_tool_variables(chat, template, is_kimi)})

    continued = is_continued(chat)
    opens_turn = chat.add_generation_prompt and not continued
    if continued:
        final = variables["messages"][-1]
        if any(final.get(key) for key in ("content", "reasoning", "name")):
            history.mark_cut(final, may_think, is_kimi)
        else:  # nothing to go on from
            variables["messages"].pop()
            continued, opens_turn = False, True
    text = template.render(guard.protect(options), **variables, add_generation_prompt=opens_turn)

    if continued:
        text, cut, _ = text.partition(history.CUT)
        if not cut:
            raise RequestError(
                "The chat template leaves out the message that is to be continued.", "messages"
            )
    elif not may_think and text[-32:].rstrip().endswith(OPEN):  # a template that has no switch
        text += CLOSE
    return text


def _template_options(chat: ChatPrompt) -> dict[str, Any]:
    options = {name: value for name, value in chat.template_kwargs.items() if value is not None}
    for name in (*SWITCHES, "preserve_thinking"):
        if not isinstance(options.get(name, False), bool):
            raise RequestError(f"chat_template_kwargs.{name} must be true or false.", "chat_template_kwargs")
    switches = {options[name] for name in SWITCHES if name in options}
    if len(switches) > 1:
        raise RequestError(
            "thinking and enable_thinking are one switch, and they differ.", "chat_template_kwargs"
        )
    thinking = next(iter(switches), None) if chat.thinking is None else chat.thinking
    return options if thinking is None else options | dict.fromkeys(SWITCHES, thinking)


def _tool_variables(chat: ChatPrompt, template: ChatTemplate, is_kimi: bool) -> dict[str, Any]:
    if not chat.tools:
        return {"tools": None}
    check_tools(chat.tools)
    if not template.takes_tools:
        raise RequestError("This model's chat template has no place for tools.", "tools")
    # Moonshot's tokenizer class does both of these, outside the template.
    return {
        "tools": sort_keys(chat.tools) if is_kimi else chat.tools,
        "tools_ts_str": declare_functions(chat.tools) if template.takes_typescript else None,
    }
