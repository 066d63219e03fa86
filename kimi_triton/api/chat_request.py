"""The body of /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, WithJsonSchema

from kimi_triton.api.fields import ChoicesBody, Effort, Templated
from kimi_triton.api.service import ChatRequest
from kimi_triton.errors import RequestError
from kimi_triton.prompt import ChatPrompt
from kimi_triton.records.params import MAX_LOGPROBS
from kimi_triton.reply import ReplyRules


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


# The renderer and the reply's plan check these fields. The schemas only describe them in /openapi.json.
_TEXT = {"type": "string"}
_PART = _object(["type"], type={"enum": ["text", "image_url", "video_url", "image_embeds"]}, text=_TEXT)
_CALL = _object(["id", "function"], id=_TEXT, function=_object(["name"], name=_TEXT, arguments=_TEXT))
_MESSAGE = _object(
    ["role", "content"],
    role={"enum": ["system", "developer", "user", "assistant", "tool"]},
    content={"type": ["string", "array", "null"], "items": _PART},
    reasoning_content=_TEXT,
    tool_calls={"type": "array", "items": _CALL},
    tool_call_id=_TEXT,
    partial={"type": "boolean"},
)
_FUNCTION = _object(
    ["name"], name=_TEXT, description=_TEXT, parameters=_object([]), strict={"type": "boolean"}
)
_TOOL = _object(["type", "function"], type={"const": "function"}, function=_FUNCTION)
_TOOL_CHOICE = {"anyOf": [{"enum": ["auto", "none", "required"]}, _TOOL]}
_FORMAT = _object(
    ["type"],
    type={"enum": ["text", "json_object", "json_schema"]},
    json_schema=_object(["schema"], name=_TEXT, schema=_object([]), strict={"type": "boolean"}),
)
Message = Annotated[Any, WithJsonSchema(_MESSAGE)]


class Conversation(Templated):
    """The fields that make the prompt, which /tokenize takes too."""

    messages: list[Message]
    tools: list[Annotated[Any, WithJsonSchema(_TOOL)]] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    media_io_kwargs: dict[str, Any] | None = None

    def to_chat(self) -> ChatPrompt:
        return ChatPrompt(
            self.messages,
            self.tools,
            self.template_kwargs(),
            thinking=self.thinks(self.reasoning_effort),
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
            media_io_kwargs=self.media_io_kwargs,
        )


class ChatCompletionBody(ChoicesBody, Conversation):
    NEUTRAL: ClassVar[Mapping[str, Any]] = {
        **ChoicesBody.NEUTRAL,
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
        "add_special_tokens": False,
        "include_reasoning": True,
    }

    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Annotated[Any, WithJsonSchema(_TOOL_CHOICE)] = None
    parallel_tool_calls: bool = True
    response_format: Annotated[dict[str, Any], WithJsonSchema(_FORMAT)] | None = None

    def to_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = self.sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            thinking_budget=self.thinking_budget(),
        )
        rules = ReplyRules(self.tool_choice, self.parallel_tool_calls, self.response_format)
        return ChatRequest(self.to_chat(), params, rules, self.cache_salt)
