"""Generate with Kimi-K2.5's first two layers at full width on a CPU, and report the peak memory.

One layer is dense and one holds 384 INT4 experts. The embedding, the head and the vision tower are whole.
Exits non-zero above the limit, which one dequantised copy of the experts (31.5 GiB) would break.
"""

import math
import resource
import sys
import time
from pathlib import Path

from kimi_triton import LLM, SamplingParams

CONFIG = Path(__file__).parents[1] / "examples" / "configs" / "kimi-k2.5"
PROMPT = [163584, 1008, 10484, 318, 15383, 387]
NUM_TOKENS = 4
LIMIT_GIB = 19


def peak_gib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def main() -> None:
    started = time.perf_counter()
    llm = LLM(
        CONFIG,
        load_format="dummy",
        dtype="bfloat16",
        kernels="torch",
        device="cpu",
        hf_overrides={"text_config": {"num_hidden_layers": 2}},
    )
    loaded = time.perf_counter()
    [completion] = llm.generate(PROMPT, SamplingParams(max_tokens=NUM_TOKENS, temperature=0, logprobs=0))
    print(f"Loaded in {loaded - started:.0f} s, then generated in {time.perf_counter() - loaded:.0f} s")
    print(f"Tokens: {completion.token_ids}")
    print(f"Peak resident memory: {peak_gib():.1f} GiB (limit {LIMIT_GIB})")

    finite = [each for each in completion.logprobs or () if math.isfinite(each.logprob)]
    if len(finite) != NUM_TOKENS:
        sys.exit(f"Expected {NUM_TOKENS} tokens with finite log-probabilities, but got {completion}.")
    if peak_gib() >= LIMIT_GIB:
        sys.exit("The peak is over the limit.")


if __name__ == "__main__":
    main()
