"""The body of OpenAI's /v1/responses, without stored state, mapped onto the one chat request."""

import json
import logging
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kimi_triton.api.fields import OPENAI_LABELS, Effort, Fields, Record, Sampling, Templated, TextOr
from kimi_triton.api.service import ChatRequest
from kimi_triton.api.writer import unpack_reasoning
from kimi_triton.errors import RequestError
from kimi_triton.prompt import ChatPrompt
from kimi_triton.reply import ReplyRules

logger = logging.getLogger(__name__)

# A custom tool takes free text. The model knows only functions, so it gets one with a single string.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def function_name(namespace: str | None, name: str) -> str:
    """The name that the model sees."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class TextPart(Record):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def in_chat(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class ImagePart(Record):
    type: Literal["input_image"]
    image_url: str

    def in_chat(self) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Content = TextOr[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class MessageItem(Record):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(Record):
    type: Literal["reasoning"]
    content: list[TextPart] = Field(default_factory=list)
    encrypted_content: str = ""
    summary: list[TextPart] = Field(default_factory=list)

    def text(self) -> str:
        written = "".join(part.text for part in self.content) or unpack_reasoning(self.encrypted_content)
        return written or "\n\n".join(part.text for part in self.summary)


class CallItem(Record):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def in_chat(self) -> dict[str, Any]:
        is_function = self.type == "function_call"
        arguments = self.arguments if is_function else json.dumps({"input": self.input}, ensure_ascii=False)
        function = {"name": function_name(self.namespace, self.name), "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class OutputItem(Record):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


def _typed(item: Any) -> Any:
    """A message may leave its type out."""
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class _Tool(Fields):
    LABELS = frozenset({"defer_loading", "output_schema"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"allowed_callers": ["direct"]}

    name: str
    description: str = ""


class FunctionTool(_Tool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def function(self) -> dict[str, Any]:
        given = {"description": self.description, "parameters": self.parameters, "strict": self.strict}
        return {name: value for name, value in given.items() if value}


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(_Tool):
    type: Literal["custom"]
    format: CustomFormat | None = None

    def function(self) -> dict[str, Any]:
        description = f"{self.description}\nGive the whole text as the string `input`."
        if self.format and self.format.definition:
            description += f" It must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"description": description.lstrip(), "parameters": _CUSTOM_PARAMETERS}


class Namespace(_Tool):
    type: Literal["namespace"]
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(Record):
    """Codex offers these unasked. They run on OpenAI's servers, so the model is not told of them."""

    type: Literal["web_search", "web_search_preview", "image_generation"]


@cache  # once for each kind
def _log_left_out(kind: str) -> None:
    logger.warning(
        "Requests offer the hosted tool %s, which cannot run here: it is left out of prompts.", kind
    )


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def in_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": function_name(self.namespace, self.name)}}


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedTool]

    def in_chat(self) -> dict[str, Any]:
        allowed = {"mode": self.mode, "tools": [tool.in_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def in_chat(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        return {
            "type": self.type,
            self.type: self.model_dump(by_alias=True, exclude_none=True, exclude={"type"}),
        }


class TextConfig(Fields):
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"verbosity": "medium"}

    format: TextFormat = Field(default_factory=TextFormat)


class ReasoningConfig(Fields):
    LABELS = frozenset({"summary", "generate_summary"})  # the reasoning is always given in full
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"mode": "standard"}

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ResponsesBody(Templated, Sampling):
    LABELS = OPENAI_LABELS - {"metadata"} | {"client_metadata", "stream_options", "max_tool_calls"}
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: TextOr[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[
        Annotated[FunctionTool | CustomTool | Namespace | HostedTool, Field(discriminator="type")]
    ] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    previous_response_id: str | None = None

    def callables(self) -> Iterator[tuple[Namespace | None, FunctionTool | CustomTool]]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from ((tool, member) for member in tool.tools)
            elif not isinstance(tool, HostedTool):
                yield None, tool

    def to_request(self) -> ChatRequest:
        if self.previous_response_id is not None:
            message = "previous_response_id is not supported: nothing is stored, so send the whole input."
            raise RequestError(message, "previous_response_id")
        if "message.output_text.logprobs" in self.include:
            raise RequestError("Log-probabilities are given only by the completion routes.", "include")
        for tool in self.tools:
            if isinstance(tool, HostedTool):
                _log_left_out(tool.type)
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _chat(self.input)
        )
        chat = ChatPrompt(
            messages,
            list(self._functions()),
            self.template_kwargs(self.reasoning.context == "all_turns"),
            thinking=self.thinks(self.reasoning.effort),
        )
        params = self.sampling(max_tokens=self.max_output_tokens, thinking_budget=self.thinking_budget())
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.in_chat()
        rules = ReplyRules(choice, self.parallel_tool_calls, self.text.format.in_chat())
        return ChatRequest(chat, params, rules, self.cache_salt, fit_context=True)

    def _functions(self) -> Iterator[dict[str, Any]]:
        previous = None
        for namespace, tool in self.callables():
            name = function_name(namespace.name if namespace else None, tool.name)
            function = {"name": name} | tool.function()
            # A namespace is described once, on its first tool.
            if namespace and namespace is not previous and namespace.description:
                own = function.get("description", "")
                function["description"] = f"{namespace.description}\n{own}".rstrip()
            previous = namespace
            yield {"type": "function", "function": function}


def _parts(content: str | list[TextPart | ImagePart]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else [p.in_chat() for p in content]


def _chat(items: list[Item]) -> list[dict[str, Any]]:
    """The reasoning, text and calls of one reply are separate items here, and one message there."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if isinstance(item, OutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            continue
        if isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
            continue
        turn = messages[-1] if messages else {}
        is_new_thought = isinstance(item, ReasoningItem) and not turn.get("tool_calls")
        if turn.get("role") != "assistant" or (is_new_thought and turn["content"]):
            turn = {"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []}
            messages.append(turn)
        if isinstance(item, ReasoningItem):
            turn["reasoning_content"] += item.text()
        elif isinstance(item, CallItem):
            turn["tool_calls"].append(item.in_chat())
        else:
            turn["content"] += _parts(item.content)
    return messages
