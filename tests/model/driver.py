"""Runs known token sequences through `Model.forward` in steps, without the engine."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch

from kimi_kernels import plan_decode
from kimi_triton.model.batch import Batch, MediaRows, Prefills, PrefixChunk

PAGE_SIZE = 16
PAGES_PER_REQUEST = 9
PREFIX_CHUNK = 12  # cached tokens per request in one chunk: small, and across page edges


@dataclass
class Request:
    token_ids: list
    steps: list  # tokens brought in each step; 1 is a decode, and 0 sits the step out
    clips: list = field(default_factory=list)


def pages_of(request):
    """Scattered and descending, so that no address is right by accident."""
    return [2 * (request * PAGES_PER_REQUEST + page) + 1 for page in reversed(range(PAGES_PER_REQUEST))]


def slots_of(request, positions):
    return [pages_of(request)[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in positions]


def poisoned_caches(model, num_requests):
    caches = [model.new_cache(2 * num_requests * PAGES_PER_REQUEST, PAGE_SIZE) for _ in model.layers]
    return [cache.fill_(torch.nan if cache.is_floating_point() else 255) for cache in caches]


def make_batch(spans, token_ids, device, media=None):
    """`spans` maps each request to the positions that it brings, decodes first."""

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    def starts(runs):
        return ints([0, *accumulate(map(len, runs))])

    def tables(group):
        return ints(map(pages_of, group)), ints(span.stop for span in group.values())

    decodes = {request: span for request, span in spans.items() if len(span) == 1}
    prefills = {request: span for request, span in spans.items() if len(span) > 1}
    chunks = []
    for first in range(0, max((span.start for span in prefills.values()), default=0), PREFIX_CHUNK):
        runs = [slots_of(each, range(span.start)[first:][:PREFIX_CHUNK]) for each, span in prefills.items()]
        chunks.append(PrefixChunk(ints(slot for run in runs for slot in run), starts(runs)))
    return Batch(
        token_ids=ints(token_ids),
        positions=ints(at for span in spans.values() for at in span),
        slots=ints(slot for request, span in spans.items() for slot in slots_of(request, span)),
        num_decode_tokens=len(decodes),
        decodes=plan_decode(*tables(decodes), PAGE_SIZE) if decodes else None,
        prefills=Prefills(starts(prefills.values()), *tables(prefills), tuple(chunks)) if prefills else None,
        media=MediaRows(ints(media), torch.stack(list(media.values()))) if media else None,
    )


def run_requests(model, requests):
    """Each request's [tokens, vocabulary] log-probabilities, with all of them sharing every step."""
    caches = poisoned_caches(model, len(requests))
    clips = [clip for request in requests for clip in request.clips]
    placeholders = [
        (index, at)
        for index, request in enumerate(requests)
        for at, token in enumerate(request.token_ids)
        if token == model.config.media_token_id
    ]
    embeddings = dict(zip(placeholders, torch.cat(model.encode_media(clips)) if clips else (), strict=True))

    results = [[] for _ in requests]
    for counts in zip(*(request.steps for request in requests), strict=True):
        order = sorted((index for index, count in enumerate(counts) if count), key=counts.__getitem__)
        spans = {index: range(len(results[index]), len(results[index]) + counts[index]) for index in order}
        rows = [(index, at) for index, span in spans.items() for at in span]
        media = {row: embeddings[key] for row, key in enumerate(rows) if key in embeddings}
        batch = make_batch(spans, [requests[index].token_ids[at] for index, at in rows], model.device, media)
        logprobs = model.logits(model(batch, caches)).log_softmax(-1)
        for (index, _), row in zip(rows, logprobs, strict=True):
            results[index].append(row)
    return [torch.stack(rows) for rows in results]
