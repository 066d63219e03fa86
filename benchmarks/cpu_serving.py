"""SmolLM2 in fp32 on a CPU: our server over HTTP against transformers' batched `generate` in this process.

Run as `python -m benchmarks.cpu_serving` on an otherwise idle machine. The two take turns, on fresh prompts.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from kimi_triton.settings import DEFAULT_MODEL
from tests.support.server import run_server

TOKENS_IN, TOKENS_OUT, ROUNDS, TARGET = 128, 64, 3, 1.5
Prompts = list[list[int]]


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    random, ratios = np.random.default_rng(0), []

    def theirs(prompts: Prompts) -> None:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": TOKENS_OUT, "max_new_tokens": TOKENS_OUT}
        out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        assert out.shape == (len(prompts), TOKENS_IN + TOKENS_OUT)

    def stream(prompt: list[int]) -> None:
        body = {"model": DEFAULT_MODEL, "prompt": prompt, "max_tokens": TOKENS_OUT, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        assert f'"completion_tokens":{TOKENS_OUT}' in client.post("/v1/completions", json=body).text.replace(
            " ", ""
        )

    def ours(prompts: Prompts) -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(stream, prompts))

    def rate(side: Callable[[Prompts], None], count: int) -> float:
        prompts, started = random.integers(100, 40_000, (count, TOKENS_IN)).tolist(), time.perf_counter()
        side(prompts)
        return count * TOKENS_OUT / (time.perf_counter() - started)

    with (
        run_server(DEFAULT_MODEL, "--dtype", "float32", "--device", "cpu") as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
    ):
        for side in (ours, theirs):
            rate(side, 1)
        for count in (1, 16):
            rounds = [(rate(ours, count), rate(theirs, count)) for _ in range(ROUNDS)]
            our_rate, their_rate = map(statistics.median, zip(*rounds, strict=True))
            ratios.append(our_rate / their_rate)
            print(
                f"{count:>2} at once: {our_rate:.1f} tokens/s against {their_rate:.1f}, {ratios[-1]:.2f} times"
            )
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
