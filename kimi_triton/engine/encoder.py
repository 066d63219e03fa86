"""From media to the embeddings of their placeholder tokens, cached by content."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_triton.engine.media import Media
from kimi_triton.model import Model
from kimi_triton.model.vision import resize_clip, upload


@dataclass(frozen=True)
class MediaWork:
    """What one step asks of the encoder. Embeddings are known by number."""

    drop: Sequence[int]  # no longer kept
    encode: Mapping[int, Media]
    spans: Sequence[tuple[int, int, int]]  # the step's placeholders in order: number, first row, end row


class EncoderIndex:
    """The scheduling side's record of what the encoder holds, so that pixels are sent and encoded once."""

    def __init__(self, capacity: int) -> None:
        """`capacity` is in tokens. What one step uses is kept whatever its size."""
        self._capacity = capacity
        self._held: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # number and tokens, oldest use first
        self._num_tokens = self._next_number = 0

    def plan(self, spans: Sequence[tuple[Media, int, int]]) -> MediaWork:
        """`spans` give each medium's first and end row in the step."""
        encode, drop = {}, []
        for media, _, _ in spans:
            if media.key not in self._held:
                encode[self._next_number] = media
                self._held[media.key] = self._next_number, media.num_tokens
                self._next_number += 1
                self._num_tokens += media.num_tokens
            self._held.move_to_end(media.key)
        in_use = len({media.key for media, _, _ in spans})
        while self._num_tokens > self._capacity and len(self._held) > in_use:
            number, num_tokens = self._held.popitem(last=False)[1]
            self._num_tokens -= num_tokens
            drop.append(number)
        return MediaWork(
            drop, encode, [(self._held[media.key][0], first, end) for media, first, end in spans]
        )


class Encoder:
    """Every rank of a first stage has one, and they are given the same work."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._embeddings: dict[int, Tensor] = {}

    def embed(self, work: MediaWork) -> Tensor:
        """[placeholder tokens, hidden]."""
        for number in work.drop:
            del self._embeddings[number]
        if work.encode:
            self._embeddings.update(
                zip(work.encode, self._shared_out(list(work.encode.values())), strict=True)
            )
        return torch.cat([self._embeddings[number][first:end] for number, first, end in work.spans])

    def encode(self, media: Sequence[Media]) -> list[Tensor]:
        """Each one's [tokens, hidden], from one pass of the tower on this rank."""
        model = self._model
        clips = [
            resize_clip(model.ops, each.frames, each.size, model.device)
            for each in media
            if each.frames is not None
        ]
        encoded = iter(model.encode_media(clips) if clips else ())
        return [
            next(encoded)
            if each.embeddings is None
            else upload(each.embeddings, model.device).to(model.dtype)
            for each in media
        ]

    def _shared_out(self, media: list[Media]) -> list[Tensor]:
        """Each rank of the tensor group encodes its share, which may be empty, and all get every result."""
        model, group = self._model, self._model.groups.tensor
        sizes = [each.num_tokens for each in media]
        joined = torch.zeros(sum(sizes), model.config.hidden_size, dtype=model.dtype, device=model.device)
        pieces = joined.split(sizes)
        mine = balance([each.cost for each in media], group.size)[group.rank]
        for index, rows in zip(mine, self.encode([media[index] for index in mine]), strict=True):
            pieces[index].copy_(rows)
        group.sum(joined)
        return [piece.clone() for piece in pieces]  # so that each can be freed alone


def balance(costs: Sequence[int], parts: int) -> list[list[int]]:
    """Deal out indices, costliest first, each to the part with the least so far."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += costs[index]
    return shares
