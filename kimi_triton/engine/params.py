"""How one request draws its tokens, and when it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from kimi_triton.errors import RequestError

MAX_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None  # None runs to the end of the context
    temperature: float | None = None  # 0 is greedy; None is the model's default
    top_p: float | None = None  # None is the model's default
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token's own log-probability
    stop: str | Sequence[str] = ()  # kept as a tuple; matched where tokens become text, not in the engine
    stop_token_ids: Sequence[int] = ()  # kept as a tuple
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        self._check_number("max_tokens", Integral, 1, math.inf, "a positive integer")
        self._check_number("temperature", Real, 0, 1e6, "a number from 0 to 1,000,000")
        self._check_number("top_p", Real, math.ulp(0), 1, "above 0 and at most 1")
        self._check_number("seed", Integral, -(2**63), 2**64 - 1, "an integer of at most 64 bits")
        self._check_number("logprobs", Integral, 0, MAX_LOGPROBS, f"an integer from 0 to {MAX_LOGPROBS}")

        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise RequestError("stop must be a non-empty string, or a list of such strings.", "stop")
        ids = self.stop_token_ids
        if not isinstance(ids, Sequence) or not all(isinstance(i, Integral) and int(i) >= 0 for i in ids):
            raise RequestError("stop_token_ids must be a list of token ids.", "stop_token_ids")
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "stop_token_ids", tuple(map(int, ids)))

    def _check_number(self, name: str, kind: type, least: float, most: float, expected: str) -> None:
        value = getattr(self, name)
        if value is None:
            return
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if not (is_number and least <= value <= most):
            raise RequestError(f"{name} must be {expected}, not {value!r}.", name)
