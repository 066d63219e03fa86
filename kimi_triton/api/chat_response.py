"""A reply as an OpenAI chat completion, whole or in chunks."""

from typing import Any

from kimi_triton.api.choices_writer import ChoicesWriter, finite
from kimi_triton.api.fields import ChoicesBody
from kimi_triton.api.generation import Event, Reply
from kimi_triton.prompt import Tokenizer
from kimi_triton.reply import CallDelta


class ChatCompletionWriter(ChoicesWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, reply: Reply, body: ChoicesBody, tokenizer: Tokenizer) -> None:
        super().__init__(reply, body, tokenizer)
        self._started: set[int] = set()

    def whole(self, events: list[Event]) -> dict[str, Any]:
        return super().whole(events) | self._prompt_logprobs(0)

    def _whole_choice(self, event: Event) -> dict[str, Any]:
        text = event.text
        message = {"role": "assistant", "content": text.content, **_reasoning_fields(text.reasoning or None)}
        if text.calls:
            message |= {"content": text.content or None, "tool_calls": [_call(call) for call in text.calls]}
        return self._choice(event, message=message)

    def write(self, event: Event) -> bytes:
        data, text = b"", event.text
        if event.index not in self._started:  # not sooner: load generators time the first chunk as a token
            self._started.add(event.index)
            role = {"role": "assistant", "content": ""}
            data = self._chunk({"index": event.index, "delta": role, "logprobs": None, "finish_reason": None})
        delta: dict[str, Any] = _reasoning_fields(text.reasoning) if text.reasoning else {}
        if text.content:
            delta["content"] = text.content
        if text.calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in text.calls]
        if delta or event.logprobs or event.finish_reason:
            data += self._chunk(self._choice(event, delta=delta))
        return data

    def _choice(self, event: Event, **fields: Any) -> dict[str, Any]:
        entries = [
            self._scored_token(token_id, scores.logprob)
            | {"top_logprobs": [self._scored_token(*other) for other in scores.top]}
            for token_id, scores in zip(event.token_ids, event.logprobs, strict=False)
        ]
        logprobs = {"content": entries} if entries else None
        return {"index": event.index, **fields, "logprobs": logprobs, "finish_reason": event.finish_reason}

    def _scored_token(self, token_id: int, logprob: float) -> dict[str, Any]:
        raw = self._tokenizer.token_bytes(token_id)
        return {"token": raw.decode(errors="replace"), "bytes": [*raw], "logprob": finite(logprob)}


def _call(call: CallDelta) -> dict[str, Any]:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _reasoning_fields(reasoning: str | None) -> dict[str, Any]:
    """Moonshot's clients read the first name, and vLLM's the second."""
    return {"reasoning_content": reasoning, "reasoning": reasoning}
