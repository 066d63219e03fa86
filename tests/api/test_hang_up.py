"""A client that leaves must give up its place in the engine."""

import httpx
import pytest

from tests.support.server import read_metrics, wait_until

ENDLESS = {"messages": [{"role": "user", "content": "Hello"}], "ignore_eos": True, "n": 2}


def test_a_dropped_request_returns_its_pages(server, http):
    before = read_metrics(server.url)
    with http.stream("POST", "/v1/chat/completions", json=ENDLESS | {"stream": True}) as response:
        assert next(response.iter_lines()).startswith("data: ")
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/chat/completions", json=ENDLESS, timeout=httpx.Timeout(60, read=0.3))

    def is_idle():
        now = read_metrics(server.url)
        return not (
            now["vllm:num_requests_running"]
            or now["vllm:num_requests_waiting"]
            or now["vllm:kv_cache_usage_perc"]
        )

    wait_until(is_idle)
    after = read_metrics(server.url)
    assert after["vllm:generation_tokens_total"] - before["vllm:generation_tokens_total"] < 4000  # of 16,000
    assert after["vllm:request_success_total", "abort"] - before["vllm:request_success_total", "abort"] >= 2
