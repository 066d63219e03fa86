"""The scheduler against a pretend device, whose every token is a checksum of the cache that it was given."""

import subprocess
import sys
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_triton.engine.pages import PagePool
from kimi_triton.engine.request import Request
from kimi_triton.engine.scheduler import NON_FINITE, Scheduler

PAGE = 4
VOCABULARY = 23


def next_token(token_ids):
    return zlib.crc32(bytes(token_ids)) % VOCABULARY


def plain_reply(prompt, max_tokens, stop):
    reply = []
    while len(reply) < max_tokens and not (reply and reply[-1] in stop):
        reply.append(next_token(prompt + reply))
    return reply


class Harness:
    """Drives a scheduler as the engine does, one step ahead of its results."""

    def __init__(self, num_pages=64, num_rows=8, budget=16):
        self.scheduler = Scheduler(PagePool(num_pages, PAGE), num_rows, budget)
        self.num_rows = num_rows
        self.cache, self.last_tokens, self.unread = {}, {}, None
        self.replies, self.reasons = {}, {}

    def add(self, prompt, max_tokens, stop=()):
        request_id = len(self.replies)
        self.replies[request_id] = []
        self.scheduler.add(Request(request_id, list(prompt), len(prompt) + max_tokens, frozenset(stop)))
        return request_id

    def step(self):
        step = self.scheduler.schedule()
        writes = [(each, each.num_computed - 1, self.last_tokens[each.row]) for each in step.decodes]
        for request, start, end in step.prefills:
            writes += [(request, position, request.token_ids[position]) for position in range(start, end)]
        assert len(writes) <= self.scheduler.token_budget
        for request, position, token in writes:
            self.cache[request.pages[position // PAGE], position % PAGE] = token
        for request in step.sampled:
            context = [self.cache[request.pages[i // PAGE], i % PAGE] for i in range(request.num_computed)]
            self.last_tokens[request.row] = next_token(context)
        unread, self.unread = self.unread, (step, [self.last_tokens[each.row] for each in step.sampled])
        for delta in self.scheduler.record(*unread, [None] * len(unread[1])) if unread else ():
            assert delta.request_id not in self.reasons
            self.replies[delta.request_id] += delta.token_ids
            if delta.finish_reason:
                self.reasons[delta.request_id] = delta.finish_reason
        self.check_ownership()
        return step

    def check_ownership(self):
        pool, running = self.scheduler.pool, self.scheduler.running
        owned = [page for request in self.scheduler.requests.values() for page in request.pages]
        assert sorted(owned + pool._free) == list(range(pool.num_pages))
        rows = [request.row for request in running]
        assert sorted(rows + self.scheduler._free_rows) == list(range(self.num_rows))
        assert len(running) + len(self.scheduler.waiting) == len(self.scheduler.requests)

    def drain(self):
        for _ in range(2000):
            if not self.scheduler.requests:
                return
            self.step()
        pytest.fail("a request never finished")


tokens = st.integers(0, VOCABULARY - 1)
arrivals = st.tuples(
    st.lists(tokens, min_size=1, max_size=12), st.integers(1, 20), st.sets(tokens, max_size=2)
)
events = st.lists(st.one_of(arrivals, arrivals, st.none(), st.integers(0, 9)), min_size=8, max_size=40)


@settings(max_examples=150)
@given(events, st.integers(8, 14), st.integers(1, 6), st.integers(1, 20))
def test_any_traffic_gives_each_request_its_plain_reply(events, num_pages, num_rows, budget):
    harness, expected, aborted = Harness(num_pages, num_rows, budget), {}, {}
    for event in events:
        if isinstance(event, tuple):
            expected[harness.add(*event)] = plain_reply(*event)
        elif event in harness.scheduler.requests:
            harness.scheduler.abort(event)
            aborted[event] = len(harness.replies[event])
        harness.step()
    harness.drain()
    assert harness.replies == {key: reply[: aborted.get(key)] for key, reply in expected.items()}
    assert harness.reasons.keys() == expected.keys() - aborted.keys()
    assert harness.scheduler.pool.num_free == num_pages


def test_decodes_advance_every_step_of_a_long_prefill():
    harness = Harness(budget=8)
    harness.add([1, 2], 30)
    harness.step()
    harness.add([3] * 17, 1)
    steps = [harness.step() for _ in range(3)]
    assert [len(step.decodes) for step in steps] == [1, 1, 1]
    assert [chunk[1:] for step in steps for chunk in step.prefills] == [(0, 7), (7, 14), (14, 17)]
    assert [[each.id for each in step.sampled] for step in steps] == [[0], [0], [0, 1]]


def test_a_length_limit_wastes_no_step_and_a_stop_token_wastes_one():
    reply = plain_reply([1], 3, ())
    for max_tokens, stop, num_steps, reason in ((3, (), 3, "length"), (9, reply[2:], 4, "stop")):
        harness = Harness()
        harness.add([1], max_tokens, stop)
        assert sum(bool(harness.step()) for _ in range(9)) == num_steps
        assert (harness.replies, harness.reasons) == ({0: reply}, {0: reason})


def test_the_newest_request_is_preempted_and_resumes():
    harness = Harness(num_pages=6)
    for first in (1, 2):
        harness.add([first] * 4, 20)
    while not harness.scheduler.num_preemptions:
        harness.step()
    assert [request.id for request in harness.scheduler.waiting] == [1]
    harness.drain()
    assert harness.scheduler.num_preemptions == 1
    assert harness.replies == {0: plain_reply([1] * 4, 20, ()), 1: plain_reply([2] * 4, 20, ())}


def test_a_prompt_starts_only_when_all_of_it_fits():
    harness = Harness(num_pages=8, budget=4)
    harness.add([1] * 4, 6)
    harness.add([2] * 28, 1)
    while 0 not in harness.reasons:
        assert all(chunk.request.id == 0 for chunk in harness.step().prefills)
    harness.drain()
    assert harness.scheduler.num_preemptions == 0


def test_non_finite_logits_end_one_request():
    scheduler = Scheduler(PagePool(8, PAGE), 2, 16)
    for request_id in range(2):
        scheduler.add(Request(request_id, [1], 5))
    failed, fine = scheduler.record(scheduler.schedule(), [NON_FINITE, 7], [None, None])
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert (fine.finish_reason, fine.token_ids) == (None, [7])
    assert scheduler.pool.num_free == 7


def test_an_id_in_use_is_refused():
    scheduler = Scheduler(PagePool(8, PAGE), 2, 16)
    scheduler.add(Request(0, [1], 5))
    with pytest.raises(ValueError, match="already"):
        scheduler.add(Request(0, [1], 5))


def test_the_package_the_scheduler_and_the_client_import_no_torch():
    program = (
        "import sys, kimi_triton.engine.scheduler, kimi_triton.engine.client;"
        "kimi_triton.SamplingParams(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
