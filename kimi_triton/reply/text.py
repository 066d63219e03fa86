"""Incremental detokenising, with stop strings."""

import codecs
from collections.abc import Sequence

from kimi_triton.prompt import Tokenizer


class TextDecoder:
    """Gives out text as soon as it is certain: never part of a character, nor the start of a stop string.

    Special tokens give no text. Once `stopped`, the stop string and all that follows it are dropped.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), min_tokens: int = 0) -> None:
        self._tokenizer = tokenizer
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # may yet grow into a stop string
        self.stopped = False

    def push(self, token_id: int) -> str:
        if self.stopped or token_id in self._tokenizer.special_ids:
            return ""
        return self._release(self._utf8.decode(self._tokenizer.token_bytes(token_id)))

    def flush(self) -> str:
        """What is still held when the reply ends. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        # The stop string that is completed first wins, wherever the tokens happen to divide the text.
        found = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        certain = 0
        while certain < len(text) and not any(stop.startswith(text[certain:]) for stop in self._stop):
            certain += 1
        self._held = text[certain:]
        return text[:certain]
