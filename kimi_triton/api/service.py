"""One chat request, whatever protocol carries it, and the checks that stand before the engine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kimi_triton.api.errors import ApiError
from kimi_triton.api.generation import Choice, PlainParser, Reply
from kimi_triton.api.json_text import count_characters
from kimi_triton.engine.client import EngineClient
from kimi_triton.errors import PromptTooLongError, RequestError
from kimi_triton.prompt import ChatPrompt, Renderer
from kimi_triton.prompt.media import PART_TYPES
from kimi_triton.prompt.thinking import SWITCHES, Thinking, thinking_after
from kimi_triton.records.messages import Prompt
from kimi_triton.records.params import SamplingParams
from kimi_triton.reply import ReplyRules, TextDecoder, plan_reply

MAX_TEXT_CHARS = 16 * 2**20  # 64 for each token of Kimi's context
MAX_SCHEMA_CHARS = 2 * 2**20


@dataclass(frozen=True)
class ChatRequest:
    chat: ChatPrompt
    params: SamplingParams
    rules: ReplyRules
    cache_salt: str | None = None
    fit_context: bool = False  # a `max_tokens` that does not fit is lowered, rather than refused


@dataclass
class Service:
    """`render` and the `prepare` methods block: call them on a worker thread."""

    engine: EngineClient
    renderer: Renderer
    model_names: list[str]  # replies carry the first
    max_open: int  # replies being prepared, waiting or running
    constrain_auto: bool = True
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    _num_open: int = field(default=0, init=False)

    @property
    def default_thinking(self) -> bool | None:
        return next(
            (self.template_defaults[name] for name in SWITCHES if name in self.template_defaults), None
        )

    def require_engine(self) -> None:
        if failure := self.engine.failure:
            raise ApiError(503, failure)

    def require_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            message = f"The model {name[:200]!r} is not served here; {self.model_names[0]!r} is."
            raise ApiError(404, message, "model", "model_not_found")

    def check_count(self, count: int) -> None:
        if count > self.max_open:
            raise RequestError(
                f"The request asks for {count} replies, and the limit is {self.max_open}.", "n"
            )

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places in the queue. For the event loop alone."""
        if self._num_open + count > self.max_open:
            message = (
                f"The queue is full: the limit is {self.max_open} replies, running and waiting together."
            )
            raise ApiError(429, message, code="queue_full")
        self._num_open += count
        try:
            yield
        finally:
            self._num_open -= count

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        check_text_size(text, "prompt")
        tokenizer = self.renderer.tokenizer
        return [*(tokenizer.start_ids if add_special_tokens else ()), *tokenizer.encode(text)]

    def render(self, chat: ChatPrompt) -> Prompt:
        check_text_size([chat.messages, chat.template_kwargs], "messages")
        _check_schema_size(chat.tools, "tools")
        options = {**self.template_defaults, **chat.template_kwargs}
        options = {name: value for name, value in options.items() if name not in SWITCHES}
        chat = replace(chat, template_kwargs=options, thinking=self._thinks(chat))
        return self.renderer.render(chat, self.engine.limits.max_model_len)

    def prepare_chat(self, request: ChatRequest) -> Reply:
        """Raises for anything wrong with the request, while a status can still be sent."""
        chat, params = request.chat, request.params
        self.check_count(params.n)
        _check_schema_size(request.rules.response_format, "response_format")
        prompt = replace(self.render(chat), cache_salt=request.cache_salt)
        room = self.engine.limits.max_model_len - len(prompt.token_ids)
        if request.fit_context and params.max_tokens and 0 < room < params.max_tokens:
            params = replace(params, max_tokens=room)
        self._check(prompt, params)
        thinking = thinking_after(self.renderer.tokenizer, prompt.token_ids)
        if thinking is Thinking.POSSIBLE and self._thinks(chat) is False:  # the template has no switch
            params = replace(params, thinking_budget=0)
        plan = plan_reply(
            self.renderer, chat, prompt, replace(request.rules, constrain_auto=self.constrain_auto)
        )
        choices = [
            Choice(index, prompt, each, plan.parser(params.stop, params.min_tokens))
            for index, each in enumerate(replace(params, grammar=plan.grammar).choices())
        ]
        return Reply(self.model_names[0], choices, params.n)

    def prepare_text(self, prompts: Sequence[Prompt], params: SamplingParams) -> Reply:
        choices: list[Choice] = []
        for prompt in prompts:
            self._check(prompt, params)
            for each in params.choices():
                decoder = TextDecoder(self.renderer.tokenizer, params.stop, params.min_tokens)
                choices.append(Choice(len(choices), prompt, each, PlainParser(decoder)))
        return Reply(self.model_names[0], choices, params.n)

    def _thinks(self, chat: ChatPrompt) -> bool | None:
        return self.default_thinking if chat.thinking is None else chat.thinking

    def _check(self, prompt: Prompt, params: SamplingParams) -> None:
        length, limit = len(prompt.token_ids), self.engine.limits.max_model_len
        wanted = params.max_tokens if length < limit and params.max_tokens else 1
        if length + wanted > limit and wanted < limit:  # agents read the numbers from these very words
            reply = "reply included" if wanted == 1 else f"and max_tokens is {wanted}"
            message = (
                f"{length} tokens > {limit - wanted} maximum, "
                f"since this model's maximum context length is {limit} tokens, {reply}."
            )
            raise PromptTooLongError(message, "prompt")
        self.engine.limits.check(prompt, replace(params, n=1))


def check_text_size(value: Any, name: str) -> None:
    """Refuses at once what would take long to tokenise, and could not fit."""
    if count_characters(value, skip=PART_TYPES) > MAX_TEXT_CHARS:
        raise ApiError(413, f"The text in {name} is over the limit of {MAX_TEXT_CHARS} characters.", name)


def _check_schema_size(value: Any, name: str) -> None:
    if count_characters(value) > MAX_SCHEMA_CHARS:
        raise RequestError(f"The size of {name} is over the limit of {MAX_SCHEMA_CHARS} characters.", name)
