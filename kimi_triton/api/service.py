"""One chat request, whatever protocol carries it, and the checks that stand before the engine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kimi_triton.api.errors import CONTEXT_EXCEEDED, ApiError
from kimi_triton.api.fields import THINKING_SWITCHES, without_switches
from kimi_triton.api.generation import Choice, PlainParser, Reply
from kimi_triton.api.json_text import count_characters
from kimi_triton.engine.client import EngineClient
from kimi_triton.engine.messages import Prompt
from kimi_triton.engine.params import SamplingParams
from kimi_triton.errors import RequestError
from kimi_triton.prompt import ChatPrompt, Renderer
from kimi_triton.reply import ReplyRules, TextDecoder, plan_reply

MAX_TEXT_CHARS = 16 * 2**20  # 64 for each token of Kimi's context
MAX_SCHEMA_CHARS = 2 * 2**20
_MEDIA_OVERFLOW = "makes the prompt at least"  # in the renderer's error for media that do not fit
_MEDIA_FIELDS = ("image_url", "video_url", "image_embeds")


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
            (self.template_defaults[k] for k in THINKING_SWITCHES if k in self.template_defaults), None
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
        return self._render(self._with_defaults(chat))

    def prepare_chat(self, request: ChatRequest) -> Reply:
        """Raises for anything wrong with the request, while a status can still be sent."""
        chat, params = self._with_defaults(request.chat), request.params
        self.check_count(params.n)
        _check_schema_size(request.rules.response_format, "response_format")
        prompt = replace(self._render(chat), cache_salt=request.cache_salt)
        room = self.engine.limits.max_model_len - len(prompt.token_ids)
        if request.fit_context and params.max_tokens and 0 < room < params.max_tokens:
            params = replace(params, max_tokens=room)
        self._check(prompt, params)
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

    def _with_defaults(self, chat: ChatPrompt) -> ChatPrompt:
        return replace(
            chat,
            template_kwargs={**without_switches(self.template_defaults), **chat.template_kwargs},
            thinking=self.default_thinking if chat.thinking is None else chat.thinking,
        )

    def _render(self, chat: ChatPrompt) -> Prompt:
        check_text_size([chat.messages, chat.template_kwargs], "messages")
        _check_schema_size(chat.tools, "tools")
        try:
            return self.renderer.render(chat, self.engine.limits.max_model_len)
        except RequestError as error:
            if _MEDIA_OVERFLOW not in str(error):
                raise
            raise ApiError(400, f"The prompt is too long: {error}", error.param, CONTEXT_EXCEEDED) from None

    def _check(self, prompt: Prompt, params: SamplingParams) -> None:
        length, limit = len(prompt.token_ids), self.engine.limits.max_model_len
        if length >= limit:  # agents look for these phrases and this code, and then shorten their history
            message = (
                f"The prompt is too long: {length} tokens > {limit - 1} maximum, "
                f"since this model's maximum context length is {limit} tokens, reply included."
            )
            raise ApiError(400, message, "prompt", CONTEXT_EXCEEDED)
        self.engine.check(prompt, replace(params, n=1))


def check_text_size(value: Any, name: str) -> None:
    """Refuses at once what would take long to tokenise, and could not fit."""
    if count_characters(value, skip=_MEDIA_FIELDS) > MAX_TEXT_CHARS:
        raise ApiError(413, f"The text in {name} is over the limit of {MAX_TEXT_CHARS} characters.", name)


def _check_schema_size(value: Any, name: str) -> None:
    if count_characters(value) > MAX_SCHEMA_CHARS:
        raise RequestError(f"The size of {name} is over the limit of {MAX_SCHEMA_CHARS} characters.", name)
