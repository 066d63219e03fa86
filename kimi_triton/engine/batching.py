"""Turns a scheduled step into tensors.

Page tables and last tokens stay on the device, one row per running request. A step uploads only what changed,
so a decode costs the host the same at any context length.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kimi_kernels import plan_decode
from kimi_triton.device import Uploader
from kimi_triton.engine.messages import Media
from kimi_triton.engine.sampler import Draws
from kimi_triton.engine.scheduler import Chunk, Step
from kimi_triton.model.batch import Batch, MediaRows, Prefills, PrefixChunk

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Inputs:
    """A step on the device. Valid until the next one is built."""

    batch: Batch
    sampled_rows: Tensor  # [sampled] each request's row in the tables
    sampled_tokens: Tensor | None  # [sampled] the index of its last token in the batch; None if all are
    draws: Draws | None  # None if all are greedy


def media_in(chunk: Chunk) -> Iterator[tuple[Media, int, int]]:
    """Each image that the chunk touches, with the start and end of the positions that they share."""
    for media in chunk.request.media:
        start, end = max(chunk.start, media.start), min(chunk.end, media.start + media.num_tokens)
        if start < end:
            yield media, start, end


def _ints(values: object) -> np.ndarray:
    return np.array(values, dtype=np.int32)


def _joined(pieces: list) -> np.ndarray:
    return np.concatenate(pieces, dtype=np.int32)


class BatchBuilder:
    def __init__(
        self, num_rows: int, max_len: int, page_size: int, prefix_chunk_len: int | None, device: torch.device
    ) -> None:
        """`prefix_chunk_len` is the most keys in an MLA prefix chunk, and None for a model without MLA."""
        self._page_size = page_size
        self._prefix_chunk_len = prefix_chunk_len
        self._upload = Uploader(device)
        # A multiple of 16, because Triton compiles another variant of a kernel for any other stride.
        shape = (num_rows, -(-max_len // (16 * page_size)) * 16)
        self._pages = np.zeros(shape, np.int32)
        self._temperatures = np.zeros(num_rows, np.float32)
        self._top_ps = np.ones(num_rows, np.float32)
        self._seeds = np.zeros(num_rows, np.int64)
        self._device_pages = torch.zeros(shape, dtype=torch.int32, device=device)
        self._last_tokens = torch.zeros(num_rows, dtype=torch.int32, device=device)

    def keep_tokens(self, inputs: Inputs, token_ids: Tensor) -> None:
        """Store sampled tokens for the next step, which is built before the host has seen them."""
        self._last_tokens[inputs.sampled_rows] = token_ids.clamp_min(0)

    def build(self, step: Step, media_embeddings: Tensor | None) -> Inputs:
        """`media_embeddings` has a row for each position that `media_in` gives for the step's prefills."""
        arrays = self._update_rows(step) | self._token_arrays(step)
        if step.prefills:
            arrays |= self._prefill_arrays(step)
        arrays |= self._draw_arrays(arrays["sampled_rows"])
        tensors = self._upload(arrays)

        if step.grown:
            self._device_pages.view(-1)[tensors["new_page_places"]] = tensors["new_pages"]
        num_decodes = len(step.decodes)
        decodes = None
        if num_decodes:
            rows = tensors["sampled_rows"][:num_decodes]
            torch.index_select(self._last_tokens, 0, rows, out=tensors["token_ids"][:num_decodes])
            page_table = self._device_pages.index_select(0, rows)
            decodes = plan_decode(page_table, tensors["decode_lengths"], self._page_size)
        batch = Batch(
            token_ids=tensors["token_ids"],
            positions=tensors["positions"],
            slots=tensors["slots"],
            num_decode_tokens=num_decodes,
            decodes=decodes,
            prefills=self._prefills(tensors) if step.prefills else None,
            media=None if media_embeddings is None else MediaRows(tensors["media_rows"], media_embeddings),
        )
        draws = None
        if "seeds" in tensors:
            positions, top_ps = tensors["sampled_positions"], tensors.get("top_ps")
            draws = Draws(tensors["temperatures"], tensors["seeds"], positions, top_ps)
        return Inputs(batch, tensors["sampled_rows"], tensors.get("sampled_tokens"), draws)

    def _update_rows(self, step: Step) -> Arrays:
        """Bring the host's tables up to date, and return the same change for the device's page table."""
        for request in step.admitted:
            self._temperatures[request.row] = request.temperature
            self._top_ps[request.row] = request.top_p
            self._seeds[request.row] = request.seed
        if not step.grown:
            return {}
        width = self._pages.shape[1]
        places: list[int] = []
        pages: list[int] = []
        for request, first in step.grown:
            places += range(request.row * width + first, request.row * width + len(request.pages))
            pages += request.pages[first:]
        change = {"new_page_places": _ints(places), "new_pages": _ints(pages)}
        self._pages.put(change["new_page_places"], change["new_pages"])
        return change

    def _token_arrays(self, step: Step) -> Arrays:
        sampled_rows = _ints([request.row for request in step.sampled])
        sampled_lengths = _ints([request.num_computed for request in step.sampled])
        num_decodes = len(step.decodes)
        decode_lengths = sampled_lengths[:num_decodes]

        token_ids: list = [np.zeros(num_decodes, np.int32)]  # filled in on the device
        positions = [decode_lengths - 1]
        slots = [self._slots(sampled_rows[:num_decodes], positions[0])]
        for request, start, end in step.prefills:
            token_ids.append(request.token_ids[start:end])
            positions.append(np.arange(start, end))
            slots.append(self._slots(request.row, positions[-1]))
        return {
            "token_ids": _joined(token_ids),
            "positions": _joined(positions),
            "slots": _joined(slots),
            "decode_lengths": decode_lengths,
            "sampled_rows": sampled_rows,
            "sampled_positions": sampled_lengths,
        }

    def _prefill_arrays(self, step: Step) -> Arrays:
        query_starts = [0]
        media_rows: list[int] = []
        sampled_tokens = list(range(len(step.decodes)))
        for chunk in step.prefills:
            shift = len(step.decodes) + query_starts[-1] - chunk.start  # from a position to a batch index
            for _, start, end in media_in(chunk):
                media_rows.extend(range(start + shift, end + shift))
            if chunk.request.decoding:  # this chunk was its last
                sampled_tokens.append(chunk.end - 1 + shift)
            query_starts.append(query_starts[-1] + chunk.end - chunk.start)
        return {
            "query_starts": _ints(query_starts),
            "prefill_rows": _ints([chunk.request.row for chunk in step.prefills]),
            "prefill_lengths": _ints([chunk.end for chunk in step.prefills]),
            "sampled_tokens": _ints(sampled_tokens),
            "media_rows": _ints(media_rows),
        } | self._prefix_arrays(step.prefills)

    def _prefix_arrays(self, chunks: list[Chunk]) -> Arrays:
        """Lay the requests' cached tokens end to end, and cut them every `prefix_chunk_len`."""
        limit = self._prefix_chunk_len
        if limit is None:
            return {}
        starts = np.cumsum([0, *(chunk.start for chunk in chunks)])
        slots = _joined([self._slots(chunk.request.row, np.arange(chunk.start)) for chunk in chunks])
        arrays = {}
        for index, first in enumerate(range(0, len(slots), limit)):
            arrays[f"prefix_slots.{index}"] = slots[first : first + limit]
            arrays[f"prefix_starts.{index}"] = _ints((starts - first).clip(0, limit))
        return arrays

    def _draw_arrays(self, rows: np.ndarray) -> Arrays:
        temperatures, top_ps = self._temperatures[rows], self._top_ps[rows]
        if not temperatures.any():
            return {}
        arrays = {"temperatures": temperatures, "seeds": self._seeds[rows]}
        if (top_ps[temperatures > 0] < 1).any():
            arrays["top_ps"] = top_ps
        return arrays

    def _slots(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        pages, offsets = np.divmod(positions, self._page_size)
        return self._pages[rows, pages] * self._page_size + offsets

    def _prefills(self, tensors: dict[str, Tensor]) -> Prefills:
        num_chunks = sum(name.startswith("prefix_slots.") for name in tensors)
        return Prefills(
            query_starts=tensors["query_starts"],
            page_table=self._device_pages.index_select(0, tensors["prefill_rows"]),
            lengths=tensors["prefill_lengths"],
            prefix_chunks=tuple(
                PrefixChunk(tensors[f"prefix_slots.{index}"], tensors[f"prefix_starts.{index}"])
                for index in range(num_chunks)
            ),
        )
