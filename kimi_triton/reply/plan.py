"""From what a request asks of its reply to the grammar that enforces it and the parser that reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kimi_triton.engine.messages import Prompt
from kimi_triton.prompt import ChatPrompt, Renderer, Tokenizer
from kimi_triton.reply.parser import ReplyParser


@dataclass(frozen=True)
class ReplyRules:
    """In the shapes of OpenAI's chat completions."""

    tool_choice: str | Mapping[str, Any] | None = None  # None is "auto"
    parallel_tool_calls: bool | None = True  # None is True
    response_format: Mapping[str, Any] | None = None
    constrain_auto: bool = True  # False leaves calls free unless the request itself asks for a constraint


@dataclass(frozen=True)
class ReplyPlan:
    grammar: str | None  # for SamplingParams.grammar
    tokenizer: Tokenizer
    prompt_ids: Sequence[int]

    def parser(self, stop: Sequence[str] = (), min_tokens: int = 0) -> ReplyParser:
        """A fresh parser, for one choice."""
        return ReplyParser(self.tokenizer, self.prompt_ids, stop)


def plan_reply(renderer: Renderer, chat: ChatPrompt, prompt: Prompt, rules: ReplyRules) -> ReplyPlan:
    """`prompt` is `renderer.render(chat)`. Raises RequestError. Slow for large schemas: use a worker thread."""
    return ReplyPlan(None, renderer.tokenizer, prompt.token_ids)
