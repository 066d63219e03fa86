"""A client that leaves must give up its place in the engine."""

import httpx
import pytest

from tests.support.server import MINI_KIMI, run_server

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}


def test_a_dropped_request_frees_the_only_slot():
    pytest.importorskip("fastapi")
    # Left to run, a request for 65,536 tokens would hold the slot far past the timeout below.
    overrides = '{"text_config": {"max_position_embeddings": 65536}}'
    flags = ["--max-num-seqs", 1, "--hf-overrides", overrides, "--max-model-len", 65536]
    with run_server(MINI_KIMI, "--kernels", "torch", *flags) as server:
        url, endless = f"{server.url}/v1/chat/completions", HELLO | {"ignore_eos": True}
        with httpx.stream("POST", url, json=endless | {"stream": True}, timeout=60) as response:
            assert next(response.iter_lines()).startswith("data: ")
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(url, json=endless, timeout=httpx.Timeout(60, read=0.5))
        reply = httpx.post(url, json=HELLO, timeout=60).json()
        assert reply["choices"][0]["message"]["content"] == "Hello, I am mini Kimi."
        assert "Traceback" not in server.log.read_text()
