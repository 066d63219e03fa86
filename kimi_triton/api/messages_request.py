"""The body of Anthropic's /v1/messages, mapped onto the one chat request."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kimi_triton.api.fields import Effort, Fields, Record, Sampling, Templated, TextOr, Thinking
from kimi_triton.api.service import ChatRequest
from kimi_triton.api.writer import unpack_reasoning
from kimi_triton.errors import RequestError
from kimi_triton.prompt import ChatPrompt
from kimi_triton.reply import ReplyRules

# Claude Code opens its system prompt with this line, which changes and so would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

Part = dict[str, Any]


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


class Text(Record):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Part]:
        return [_text(self.text)]


class InlineSource(Record):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(Record):
    type: Literal["url"]
    url: str


class Image(Record):
    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource, Field(discriminator="type")]

    def parts(self) -> list[Part]:
        source = self.source
        url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
        return [{"type": "image_url", "image_url": {"url": url}}]


class TextSource(Record):
    type: Literal["text"]
    data: str


class Document(Record):
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"citations": {"enabled": False}}

    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    def parts(self) -> list[Part]:
        return [
            _text("".join(f"{text}\n\n" for text in (self.title, self.context, self.source.data) if text))
        ]


class ToolReference(Record):
    """The result of a search among the request's tools, all of which the prompt declares."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Part]:
        return [_text(f"{self.tool_name}\n")]


class Reasoning(Record):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Record):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = Field(default_factory=dict)

    def call(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.input, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class ToolResult(Record):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextOr[Annotated[Text | Image | Document | ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False

    def message(self) -> dict[str, Any]:
        content = self.content
        parts = (
            [_text(content)] if isinstance(content, str) else [p for block in content for p in block.parts()]
        )
        flag = [_text("Error: ")] if self.is_error else []  # the chat formats have no place for the flag
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": flag + parts}


Block = Annotated[Text | Image | Document | Reasoning | ToolUse | ToolResult, Field(discriminator="type")]
_ALLOWED_BLOCKS = {
    "system": (Text,),
    "user": (Text, Image, Document, ToolResult),
    "assistant": (Text, Reasoning, ToolUse),
}


class Turn(Record):
    role: Literal["user", "assistant", "system"]
    content: TextOr[Block]
    clear_at: Literal["never", "next_user_message"] = "never"


class Tool(Fields):
    LABELS = frozenset({"cache_control", "eager_input_streaming", "defer_loading"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"allowed_callers": ["direct"]}

    type: Literal["custom"] = "custom"  # the other kinds run on Anthropic's servers, or are built into Claude
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False

    def function(self) -> dict[str, Any]:
        function: dict[str, Any] = {"name": self.name, "parameters": self.input_schema}
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        if description := "\n".join(filter(None, [self.description, *examples])):
            function["description"] = description
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def in_chat(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None  # these models have one level
    format: OutputFormat | None = None


class KeptTurns(Fields):
    type: Literal["all", "thinking_turns"]
    value: Literal[1] = 1  # the current turn, which the template always keeps


class ClearThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns | None = None


class ContextManagement(Fields):
    edits: list[ClearThinking] = Field(default_factory=list)

    def keeps_thinking(self) -> bool:
        return any(getattr(edit.keep, "type", edit.keep) == "all" for edit in self.edits)


class ShownThinking(Thinking):
    LABELS = frozenset({"block_binding"})  # no block here is bound to its conversation

    # Any but "omitted" gives the reasoning in full.
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class CountTokensBody(Templated, Sampling):
    LABELS = frozenset({"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"})

    messages: list[Turn]
    system: TextOr[Text] = ""
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ShownThinking = Field(default_factory=ShownThinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    stop_sequences: list[str] = Field(default_factory=list)
    max_tokens: int | None = None

    def to_chat(self, default_thinking: bool | None) -> ChatPrompt:
        """In this protocol a request thinks only if it says so, and a last assistant turn is a prefill."""
        if not self.messages:
            raise RequestError("messages must hold at least one message.", "messages")
        messages = _system_messages(_blocks(self.system))
        for role, blocks in _merge_turns(self.messages):
            messages += _CONVERTERS[role](blocks)
        thinking, last = self.thinks(), messages[-1] if messages else {}
        return ChatPrompt(
            messages,
            [tool.function() for tool in self.tools],
            self.template_kwargs(self.context_management.keeps_thinking()),
            thinking=bool(default_thinking) if thinking is None else thinking,
            continue_final_message=last.get("role") == "assistant" and not last["tool_calls"],
        )


class MessagesBody(CountTokensBody):
    max_tokens: int

    def to_request(self, default_thinking: bool | None) -> ChatRequest:
        params = self.sampling(
            max_tokens=self.max_tokens, stop=self.stop_sequences, thinking_budget=self.thinking_budget()
        )
        response_format = None
        if output := self.output_config.format or self.output_format:
            schema = {"name": "output", "schema": output.json_schema, "strict": True}
            response_format = {"type": "json_schema", "json_schema": schema}
        choice = self.tool_choice
        rules = ReplyRules(choice.in_chat(), not choice.disable_parallel_tool_use, response_format)
        return ChatRequest(self.to_chat(default_thinking), params, rules, self.cache_salt, fit_context=True)


def _blocks(content: str | Sequence[Block]) -> list[Any]:
    return [Text(type="text", text=content)] if isinstance(content, str) else list(content)


def _merge_turns(turns: list[Turn]) -> list[tuple[str, list[Any]]]:
    """Assistant turns in a row are one turn: clients may store each block of a reply as its own."""
    merged: list[tuple[str, list[Any]]] = []
    last_user = max((number for number, turn in enumerate(turns) if turn.role == "user"), default=0)
    for number, turn in enumerate(turns):
        if turn.role == "system" and turn.clear_at == "next_user_message" and number < last_user:
            continue
        blocks = _blocks(turn.content)
        for index, block in enumerate(blocks):
            if not isinstance(block, _ALLOWED_BLOCKS[turn.role]):
                where = f"messages[{number}].content[{index}]"
                raise RequestError(
                    f"{where} has type {block.type}, which role {turn.role} cannot hold.", where
                )
        if merged and merged[-1][0] == turn.role == "assistant":
            merged[-1][1].extend(blocks)
        else:
            merged.append((turn.role, blocks))
    return merged


def _system_messages(blocks: list[Any]) -> list[dict[str, Any]]:
    text = "\n\n".join(filter(None, (_BILLING_LINE.sub("", block.text) for block in blocks)))
    return [{"role": "system", "content": text}] if text else []


def _user_messages(blocks: list[Any]) -> list[dict[str, Any]]:
    """Results come first, since they must follow their calls."""
    results = [block.message() for block in blocks if isinstance(block, ToolResult)]
    parts = [part for block in blocks if not isinstance(block, ToolResult) for part in block.parts()]
    return results if results and not parts else [*results, {"role": "user", "content": parts}]


def _assistant_messages(blocks: list[Any]) -> list[dict[str, Any]]:
    thoughts = (
        each.thinking or unpack_reasoning(each.signature) for each in blocks if isinstance(each, Reasoning)
    )
    message = {
        "role": "assistant",
        "reasoning_content": "".join(thoughts) or None,
        "content": "".join(block.text for block in blocks if isinstance(block, Text)),
        "tool_calls": [block.call() for block in blocks if isinstance(block, ToolUse)],
    }
    return [message]


_CONVERTERS = {"system": _system_messages, "user": _user_messages, "assistant": _assistant_messages}
