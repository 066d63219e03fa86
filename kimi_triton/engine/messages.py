"""What goes into the engine and what comes out: plain data, with no torch."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True, eq=False)
class Media:
    """An image or a clip, and the run of placeholder tokens that its embeddings replace."""

    frames: np.ndarray  # uint8 [frames, height, width, 3], resized but not padded
    start: int
    num_tokens: int


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    media: tuple[Media, ...] = ()


@dataclass(frozen=True)
class TokenLogprobs:
    """Log-probabilities under the model's own distribution, before temperature and truncation."""

    logprob: float  # of the token itself
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first


@dataclass(frozen=True)
class Delta:
    """What one step added to one request. The request's last delta has a `finish_reason`."""

    request_id: int
    token_ids: list[int]  # under "stop", the last one is the stop token
    logprobs: list[TokenLogprobs] | None = None  # one per token, when asked for
    finish_reason: Literal["stop", "length", "error"] | None = None
    error: str | None = None
