"""Decides what each step computes. Integers and lists only: nothing here imports torch.

One rule covers prefill, chunked prefill and decode: advance a request from what is computed towards what is
known, within the step's token budget. A request that catches up is sampled, and so knows one more token.

Step n + 1 is scheduled before step n's tokens are recorded, but step n + 2 never is.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kimi_triton.engine.messages import Delta, TokenLogprobs
from kimi_triton.engine.pages import PagePool
from kimi_triton.engine.request import NO_ROW, Request

NON_FINITE = -1  # stands for the token of a request whose logits held a NaN or an infinity
NON_FINITE_ERROR = "The model's logits for this request were not finite; float16 overflow is a common cause."


class Chunk(NamedTuple):
    """The positions from `start` to `end` of a request that is prefilling."""

    request: Request
    start: int
    end: int


@dataclass(slots=True)
class Step:
    """One forward pass. The scheduler has already advanced its requests past it."""

    decodes: list[Request] = field(default_factory=list)  # one token each
    prefills: list[Chunk] = field(default_factory=list)
    sampled: list[Request] = field(default_factory=list)  # the decodes, then the prefills that end here
    admitted: list[Request] = field(default_factory=list)  # they have just been given a row
    grown: list[tuple[Request, int]] = field(default_factory=list)  # with the index of the first new page

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills)


class Scheduler:
    def __init__(self, pool: PagePool, num_rows: int, token_budget: int) -> None:
        self.pool = pool
        self.token_budget = token_budget
        self.requests: dict[int, Request] = {}  # every unfinished request: each is waiting or running
        self.waiting: deque[Request] = deque()  # oldest first, and all newer than those running
        self.running: list[Request] = []  # oldest first
        self.num_preemptions = 0
        self._free_rows = list(reversed(range(num_rows)))

    def add(self, request: Request) -> None:
        """Queue a request that would fit in the pool by itself."""
        if request.id in self.requests:
            raise ValueError(f"Request {request.id} is already in the engine.")
        self.requests[request.id] = request
        self.waiting.append(request)

    def abort(self, request_id: int) -> None:
        """Drop a request and free its pages. One that has already finished is ignored."""
        if request := self.requests.get(request_id):
            self._finish(request)

    def schedule(self) -> Step:
        step = Step()
        budget = self.token_budget
        preemptions_before = self.num_preemptions

        # Decodes go first. Preemption shortens `running` from its end, which this loop has yet to reach.
        for request in self.running:
            if request.decoding and budget and request.num_known < request.max_len:
                budget -= self._advance(request, budget, step)
        for request in self.running:
            if not request.decoding and budget:
                budget -= self._advance(request, budget, step)

        # A request preempted just now may have a token on its way, which its new prefill must include.
        if self.num_preemptions == preemptions_before:
            while budget and self.waiting and self._has_room_for(self.waiting[0]):
                budget -= self._advance(self._admit(step), budget, step)
        return step

    def record(
        self, step: Step, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs | None]
    ) -> list[Delta]:
        """Give each of `step.sampled` its token, and finish the requests that end with it."""
        deltas = []
        for request, token_id, scores in zip(step.sampled, token_ids, logprobs, strict=True):
            if request.finished:  # it stopped, or was aborted, after this step was launched
                continue
            if token_id == NON_FINITE:
                self._finish(request)
                deltas.append(Delta(request.id, [], None, "error", NON_FINITE_ERROR))
                continue
            request.token_ids.append(token_id)
            reason: Literal["stop", "length"] | None = None
            if token_id in request.stop_token_ids:
                reason = "stop"
            elif len(request.token_ids) == request.max_len:
                reason = "length"
            if reason:
                self._finish(request)
            deltas.append(Delta(request.id, [token_id], None if scores is None else [scores], reason))
        return deltas

    def _advance(self, request: Request, budget: int, step: Step) -> int:
        """Put as much of the request in the step as `budget` allows, and return how many tokens that is."""
        start, known = request.num_computed, request.num_known
        end = known if known - start <= budget else start + budget
        if end > len(request.pages) * self.pool.page_size and not self._grow(request, step):
            return 0
        request.num_computed = end
        if request.decoding:
            step.decodes.append(request)
        else:
            step.prefills.append(Chunk(request, start, end))
        if end == known:
            request.num_known = known + 1
            request.decoding = True
            step.sampled.append(request)
        return end - start

    def _has_room_for(self, request: Request) -> bool:
        # A page is left for each running request to grow into, or it would soon evict the newcomer.
        needed = self.pool.missing(request, request.num_known) + len(self.running)
        return bool(self._free_rows) and needed <= self.pool.num_free

    def _admit(self, step: Step) -> Request:
        request = self.waiting.popleft()
        request.row = self._free_rows.pop()
        self.running.append(request)
        step.admitted.append(request)
        return request

    def _grow(self, request: Request, step: Step) -> bool:
        """Get pages for all the request knows, preempting the newest. False if that meant this request."""
        count = self.pool.missing(request, request.num_known)
        while count > self.pool.num_free:
            newest = self.running[-1]
            self._release(newest)
            self.waiting.appendleft(newest)
            self.num_preemptions += 1
            if newest is request:
                return False
        step.grown.append((request, len(request.pages)))
        self.pool.grow(request, count)
        return True

    def _finish(self, request: Request) -> None:
        request.finished = True
        del self.requests[request.id]
        if request.row == NO_ROW:
            self.waiting.remove(request)
        else:
            self._release(request)

    def _release(self, request: Request) -> None:
        # A launched step may still write to the row and the pages. Their next owner's steps run after it.
        self.running.remove(request)
        self.pool.release(request)
        self._free_rows.append(request.row)
        request.row, request.num_computed, request.decoding = NO_ROW, 0, False
