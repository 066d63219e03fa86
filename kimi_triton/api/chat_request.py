"""The body of /v1/chat/completions. Each field is obeyed, refused, or unable to change the answer."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kimi_triton.api.service import ChatRequest
from kimi_triton.engine.params import MAX_LOGPROBS, SamplingParams
from kimi_triton.errors import RequestError
from kimi_triton.prompt import ChatPrompt

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024

_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Clients send these by default. Only the values that ask for nothing are accepted.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "top_k": [-1, 0],
    "min_p": [0],
    "min_tokens": [0],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tool_choice": ["auto"],
    "parallel_tool_calls": [True],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "skip_special_tokens": [True],
    "echo": [False],
}
_NEUTRAL_WITHOUT_TOOLS: dict[str, list[Any]] = {
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True, False],
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatCompletionBody(_Strict):
    model: str | None = None
    messages: list[Any]  # checked by the renderer, as are tools
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Any = ()  # checked by SamplingParams
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = SamplingParams(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            logprobs=self.top_logprobs if self.logprobs else None,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )
        if len(params.stop) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARS for stop in params.stop):
            message = f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_CHARS} characters."
            raise RequestError(message, "stop")
        return ChatRequest(
            self.model, ChatPrompt(self.messages, self.tools, self.chat_template_kwargs), params
        )


def parse_body(body: dict[str, Any]) -> ChatCompletionBody:
    """A null field counts as absent."""
    given = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    neutral = _NEUTRAL_VALUES if given.get("tools") else _NEUTRAL_VALUES | _NEUTRAL_WITHOUT_TOOLS
    for name, values in neutral.items():
        if given.pop(name, values[0]) not in values:
            raise RequestError(f"{name} is supported only as {json.dumps(values[0])}.", name)
    try:
        return ChatCompletionBody.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise RequestError(f"{name} is not supported.", name) from None
        raise RequestError(f"{name or 'The request'} is invalid: {first['msg']}.", name or None) from None
