"""A reply as an OpenAI chat completion, whole or in chunks."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from kimi_triton.api.chat_request import StreamOptions
from kimi_triton.api.errors import ApiError
from kimi_triton.api.service import Reply, ReplyEvent
from kimi_triton.api.transport import data_event
from kimi_triton.prompt import Tokenizer

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class ChatCompletionWriter:
    def __init__(self, reply: Reply, model_name: str, tokenizer: Tokenizer) -> None:
        self._reply, self._tokenizer = reply, tokenizer
        self._header = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> dict[str, Any]:
        async with aclosing(self._reply.events) as source:
            events = [event async for event in source]
        reasoning = "".join(event.text.reasoning for event in events)
        content = "".join(event.text.content for event in events)
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": content, **_reasoning_fields(reasoning or None)},
            "logprobs": self._logprobs(events),
            "finish_reason": events[-1].finish_reason,
        }
        usage = self._usage(len(events))
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": usage}

    async def chunks(self, options: StreamOptions) -> AsyncGenerator[bytes, None]:
        header = self._header | {"object": "chat.completion.chunk"}
        num_tokens = 0

        def chunk(delta: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None) -> bytes:
            choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
            usage = self._usage(num_tokens) if options.continuous_usage_stats else None
            return data_event(header | {"choices": [choice], "usage": usage})

        try:
            async with aclosing(self._reply.events) as events:
                async for event in events:
                    if num_tokens == 0:  # not sooner: load generators time the first chunk as the first token
                        yield chunk({"role": "assistant", "content": ""})
                    num_tokens += 1
                    delta = _reasoning_fields(event.text.reasoning) if event.text.reasoning else {}
                    if event.text.content:
                        delta["content"] = event.text.content
                    if delta or event.logprobs or event.finish_reason:
                        yield chunk(delta, self._logprobs([event]), event.finish_reason)
            if options.include_usage:
                yield data_event(header | {"choices": [], "usage": self._usage(num_tokens)})
        except ApiError as error:  # the status is already sent
            yield data_event(error.openai_body())
        yield b"data: [DONE]\n\n"

    def _usage(self, num_tokens: int) -> dict[str, int]:
        prompt = self._reply.num_prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": num_tokens, "total_tokens": prompt + num_tokens}

    def _logprobs(self, events: list[ReplyEvent]) -> dict[str, Any] | None:
        entries = [
            self._scored_token(event.token_id, event.logprobs.logprob)
            | {"top_logprobs": [self._scored_token(*other) for other in event.logprobs.top]}
            for event in events
            if event.logprobs
        ]
        return {"content": entries} if entries else None

    def _scored_token(self, token_id: int, logprob: float) -> dict[str, Any]:
        raw = self._tokenizer.token_bytes(token_id)
        return {
            "token": raw.decode(errors="replace"),
            "bytes": [*raw],
            "logprob": max(logprob, _LOWEST_LOGPROB),
        }


def _reasoning_fields(reasoning: str | None) -> dict[str, str | None]:
    """Moonshot's clients read the first name, and vLLM's the second."""
    return {"reasoning_content": reasoning, "reasoning": reasoning}
