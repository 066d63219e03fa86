"""What the request bodies share. Each field is obeyed, refused, or unable to change the answer."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator

from kimi_triton.errors import RequestError
from kimi_triton.prompt.thinking import SWITCHES
from kimi_triton.records.params import MAX_CHOICES, MAX_LOGPROBS, SamplingParams

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

T = TypeVar("T")
TextOr = Annotated[
    Annotated[str, Tag("text")] | Annotated[list[T], Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list) else "text"),
]


class Fields(BaseModel):
    """An object in a request. A null field counts as absent, and an unknown one is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")

    LABELS: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change the answer
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}  # fields accepted only with the value that asks for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if value is not None and name not in cls.LABELS}
        for name, neutral in cls.NEUTRAL.items():
            if kept.pop(name, neutral) != neutral:
                raise RequestError(f"{name} is supported only as {json.dumps(neutral)}.", name)
        # JSON has one kind of number, so 20.0 is as good an integer as 20.
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in kept.items()
        }


class Record(Fields):
    """A piece of history. Clients send replies back with ids, statuses and cache marks, which say nothing."""

    model_config = ConfigDict(extra="ignore")


class Body(Fields):
    model: str | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
            raise cause
        name = _place(given, first["loc"], first["type"] == "missing")
        if first["type"] == "extra_forbidden":
            raise RequestError(f"{name} is not supported.", name)
        raise RequestError(f"{name} is invalid: {first['msg'][:500]}.", name)


def _place(value: Any, steps: tuple[int | str, ...], is_missing: bool) -> str:
    """Where a fault is in the request. pydantic's path also names each branch of a union that it took."""
    place, tag = "", None
    for number, step in enumerate(steps, 1):
        if isinstance(step, int) and isinstance(value, list):
            place, value = f"{place}[{step}]", value[step]
        elif (
            isinstance(value, dict)
            and step != tag
            and (step in value or (is_missing and number == len(steps)))
        ):
            place, value = f"{place}.{step}", value.get(step)
        else:
            tag = None
            continue
        tag = value.get("type") if isinstance(value, dict) else None
    return place.removeprefix(".")


class Sampling(Body):
    """The rules that every protocol takes. `SamplingParams` checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = Field(default_factory=dict)
    seed: int | None = None
    min_tokens: int = 0
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    stream: bool = False

    def sampling(self, **others: Any) -> SamplingParams:
        if not all(key.isdecimal() and len(key) < 20 for key in self.logit_bias):
            raise RequestError("The keys of logit_bias must be token ids.", "logit_bias")
        rules = {name: getattr(self, name) for name in _RULES}
        rules["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()}
        params = SamplingParams(**rules, **others)
        if len(params.stop) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARS for stop in params.stop):
            message = f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_CHARS} characters."
            raise RequestError(message, "stop")
        return params


_RULES = Sampling.model_fields.keys() - {"model", "cache_salt", "stream"}

OPENAI_LABELS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


class StreamOptions(Fields):
    LABELS = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(Sampling):
    """What OpenAI's two completion routes share."""

    LABELS = OPENAI_LABELS
    NEUTRAL: ClassVar[Mapping[str, Any]] = {
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1,
        "skip_special_tokens": True,
        "include_stop_str_in_output": False,
        "priority": 0,
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: TextOr[str] = Field(default_factory=list)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def sampling(self, **others: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        own = {"n": self.n, "stop": self.stop, "prompt_logprobs": self.prompt_logprobs}
        return super().sampling(**own | others)


class Thinking(Fields):
    """Moonshot's field and Anthropic's, which agree where they overlap."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = Field(default=None, ge=0)
    keep: Literal["all"] | None = None


class Templated(Body):
    """The thinking switch, under the names that every chat protocol takes."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: Thinking = Field(default_factory=Thinking)
    thinking_token_budget: int | None = Field(None, ge=0)

    def thinks(self, effort: Effort | None = None) -> bool | None:
        """Many clients always send an effort, so it counts only where no other switch is given."""
        switches = [self.chat_template_kwargs.get(name) for name in SWITCHES]
        switches += [self.enable_thinking, self.thinking.type and self.thinking.type != "disabled"]
        given = [switch for switch in switches if switch is not None]
        if not all(isinstance(switch, bool) and switch == given[0] for switch in given):
            message = (
                "thinking, enable_thinking and thinking.type are one switch, which must be true or false."
            )
            raise RequestError(message, "thinking")
        if given:
            return given[0]
        return None if effort is None else effort != "none"

    def template_kwargs(self, keep_thinking: bool = False) -> dict[str, Any]:
        kept = {"preserve_thinking": True} if keep_thinking or self.thinking.keep else {}
        return kept | self.chat_template_kwargs

    def thinking_budget(self) -> int | None:
        budgets = (self.thinking.budget_tokens, self.thinking_token_budget)
        return min((budget for budget in budgets if budget is not None), default=None)
