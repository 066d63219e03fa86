"""What goes into the engine and what comes out: plain data, with no torch."""

from dataclasses import dataclass
from typing import Literal

from kimi_triton.records.media import Media


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    media: tuple[Media, ...] = ()
    cache_salt: str | None = None  # only prompts with the same salt share cached pages


@dataclass(frozen=True)
class TokenLogprobs:
    """Log-probabilities under the model's own distribution, before penalties, temperature and truncation."""

    logprob: float  # of the token itself
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first


@dataclass(slots=True)
class Delta:
    """What one step added to one request. The request's last delta has a `finish_reason`."""

    request_id: int
    token_ids: list[int]  # under "stop", the last one is the stop token
    logprobs: list[TokenLogprobs] | None = None  # one per token, when asked for
    finish_reason: Literal["stop", "length", "error"] | None = None
    error: str | None = None
    num_cached_tokens: int = 0  # of the prompt, which were found in the prefix cache
    # In the first delta, when asked for: one for each prompt token but the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    invalid: bool = False  # the error is the request's own fault


@dataclass(slots=True)
class Stats:
    """The engine's state after a step. Token counts and preemptions are totals since it started."""

    num_running: int = 0
    num_waiting: int = 0
    num_used_pages: int = 0  # held by requests; a page that only the prefix cache keeps is free
    num_preemptions: int = 0
    num_prompt_tokens: int = 0  # of the requests that have started
    num_cached_tokens: int = 0  # the part of those found in the prefix cache
    num_generated_tokens: int = 0
    num_recomputed_tokens: int = 0  # computed again after a preemption
    num_drafts: int = 0  # verifications of drafted tokens, counted for each request
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
