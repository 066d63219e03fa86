"""One chat request and its reply, whatever protocol carries them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from kimi_triton.api.errors import ApiError
from kimi_triton.engine.client import EngineClient
from kimi_triton.engine.messages import Prompt, TokenLogprobs
from kimi_triton.engine.params import SamplingParams
from kimi_triton.prompt import ChatPrompt, Renderer
from kimi_triton.reply import ReplyParser, ReplyText


@dataclass(frozen=True)
class ChatRequest:
    model: str | None  # None is whichever model is served
    chat: ChatPrompt
    params: SamplingParams


@dataclass(frozen=True)
class ReplyEvent:
    """One generated token. Its text may be empty, or include text held back from earlier tokens."""

    token_id: int
    text: ReplyText
    logprobs: TokenLogprobs | None
    finish_reason: str | None  # on the last event: "stop" or "length"


@dataclass(frozen=True)
class Reply:
    num_prompt_tokens: int
    events: AsyncGenerator[
        ReplyEvent, None
    ]  # generation starts when this is read, and ends when it is closed


@dataclass(frozen=True)
class ChatService:
    engine: EngineClient
    renderer: Renderer
    model_names: list[str]  # replies carry the first

    def require_engine(self) -> None:
        if not self.engine.healthy:
            raise ApiError(503, "The engine has stopped.")

    async def accept(self, request: ChatRequest) -> Reply:
        """Raises for anything wrong with the request, while a status can still be sent."""
        if request.model is not None and request.model not in self.model_names:
            message = f"The model {request.model!r} is not served here; {self.model_names[0]!r} is."
            raise ApiError(404, message, "model", "model_not_found")
        self.require_engine()
        prompt = await asyncio.to_thread(self._prepare, request)
        return Reply(len(prompt.token_ids), self._generate(prompt, request.params))

    def _prepare(self, request: ChatRequest) -> Prompt:
        prompt = self.renderer.render(request.chat, self.engine.limits.max_model_len)
        self.engine.check(prompt, request.params)
        return prompt

    async def _generate(self, prompt: Prompt, params: SamplingParams) -> AsyncGenerator[ReplyEvent, None]:
        parser = ReplyParser(self.renderer.tokenizer, prompt.token_ids, params.stop)
        async with aclosing(self.engine.generate(prompt, params)) as deltas:
            async for delta in deltas:
                if delta.finish_reason == "error":
                    raise ApiError(500, delta.error or "The engine failed.")
                for index, token_id in enumerate(delta.token_ids):
                    reason = delta.finish_reason if index == len(delta.token_ids) - 1 else None
                    text = ReplyText() if reason == "stop" else parser.push(token_id)
                    if reason:
                        text += parser.flush()
                    if parser.stopped:
                        reason = "stop"
                    yield ReplyEvent(
                        token_id, text, delta.logprobs[index] if delta.logprobs else None, reason
                    )
                    if reason:
                        return
        raise ApiError(500, "The engine ended the reply without a last token.")
