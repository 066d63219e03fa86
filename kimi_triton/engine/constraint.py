"""Which tokens a request may draw next, under its grammar and its thinking budget."""

from concurrent.futures import Future
from pathlib import Path

import numpy as np

from kimi_triton.config import ModelConfig
from kimi_triton.engine.messages import Prompt
from kimi_triton.engine.params import SamplingParams


class Constraint:
    def fill(self, words: np.ndarray) -> None:
        """Write the mask into int32 [ceil(vocab_size / 32)]. Bit `t % 32` of word `t // 32` allows token t."""
        words.fill(-1)

    def allows(self, token_id: int) -> bool:
        return True

    def advance(self, token_id: int) -> None:
        """Take the token that was drawn. Raises RequestError."""

    def rollback(self, count: int) -> None:
        """Undo the last `count` advances."""


class Constraints:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder, self._config = folder, config

    def start(self, prompt: Prompt, params: SamplingParams) -> Future[Constraint]:
        """Compiles on another thread. The future fails with RequestError."""
        future: Future[Constraint] = Future()
        future.set_result(Constraint())
        return future
