"""From logits to tokens, on the device and with no host read."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_triton.device import Download
from kimi_triton.engine.messages import TokenLogprobs
from kimi_triton.engine.request import Request
from kimi_triton.engine.scheduler import NON_FINITE

TINY = 1e-20

# SplitMix64 (Steele, Lea and Flood, 2014), as signed integers: its increment, then (shift, multiplier) twice.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


@dataclass(frozen=True)
class Draws:
    """How the requests that are not greedy draw. Each tensor has one entry for every row of logits."""

    temperatures: Tensor  # fp32; 0 is greedy
    seeds: Tensor  # int64
    positions: Tensor  # int32; with the seed, this alone decides the random numbers
    top_ps: Tensor | None  # fp32; None when no request truncates


def choose_tokens(logits: Tensor, draws: Draws | None) -> Tensor:
    """Return int32 [requests] from fp32 [requests, vocabulary], with `NON_FINITE` for a spoilt row."""
    peaks, token_ids = logits.max(-1)
    finite = peaks.isfinite() & logits.amin(-1).isfinite()
    if draws is not None:
        weights = ((logits - peaks[:, None]) / draws.temperatures.clamp_min(TINY)[:, None]).softmax(-1)
        if draws.top_ps is not None:
            weights = _keep_nucleus(weights, draws.top_ps)
        token_ids = torch.where(draws.temperatures > 0, _draw(weights, draws), token_ids)
    return torch.where(finite, token_ids, NON_FINITE).int()


def _keep_nucleus(probabilities: Tensor, top_ps: Tensor) -> Tensor:
    """Zero all but the fewest tokens whose probabilities reach top_p."""
    ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
    # Rounding can take a running sum past 1, where a top_p of 1 must still drop nothing.
    limits = torch.where(top_ps < 1, top_ps.clamp_min(TINY), torch.inf)
    dropped = ranked.cumsum(-1) - ranked >= limits[:, None]
    return probabilities.scatter(-1, order, ranked.masked_fill(dropped, 0))


def _draw(weights: Tensor, draws: Draws) -> Tensor:
    """Draw an index in proportion to its weight: the winner of a race of weight / exponential noise.

    One race picks a row of the vocabulary laid out as a square, and a second picks a token in that row. This
    takes 2 * sqrt(vocabulary) random numbers, and unlike a search of running sums it seldom changes its
    answer when another batch rounds the logits differently.
    """
    count, vocabulary = weights.shape
    side = math.isqrt(vocabulary - 1) + 1
    square = F.pad(weights, (0, side * side - vocabulary)).view(count, side, side)
    noise = _exponential_noise(draws.seeds, draws.positions, 2 * side)
    rows = (square.sum(-1) / noise[:, :side]).argmax(-1)
    columns = (square[torch.arange(count, device=rows.device), rows] / noise[:, side:]).argmax(-1)
    return rows * side + columns


def _exponential_noise(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    """Positive fp32 [requests, width], from the part of each seed's stream that its position owns."""
    counters = positions.long()[:, None] * width + torch.arange(1, width + 1, device=seeds.device)
    bits = seeds[:, None] + counters * _INCREMENT
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ _top_bits(bits, 64 - shift)) * multiplier
    return -((_top_bits(bits, 23) + 0.5) / 2**23).log()


def _top_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)) & ((1 << count) - 1)


class Sampled:
    """A step's tokens, and the log-probabilities that were asked for, on their way to the host."""

    def __init__(self, requests: list[Request], logits: Tensor, token_ids: Tensor) -> None:
        self._counts = [request.num_logprobs for request in requests]
        tensors = [token_ids]
        if asked := [count for count in self._counts if count is not None]:
            logprobs = logits.log_softmax(-1)
            own = logprobs.gather(-1, token_ids.clamp_min(0).long()[:, None])[:, 0]
            tensors += [own, *logprobs.topk(min(max(asked), logits.shape[1]))]
        self._download = Download(tensors)

    def read(self) -> tuple[list[int], list[TokenLogprobs | None]]:
        token_ids, *scores = (array.tolist() for array in self._download.wait())
        if not scores:
            return token_ids, [None] * len(token_ids)
        return token_ids, [
            None if count is None else TokenLogprobs(own, tuple(zip(ids[:count], top[:count], strict=True)))
            for count, own, top, ids in zip(self._counts, *scores, strict=True)
        ]
