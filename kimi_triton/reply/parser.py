"""Divides a reply into reasoning and answer. It goes by token ids, so a spelled-out marker is only text."""

from collections.abc import Sequence

from kimi_triton.prompt import Tokenizer
from kimi_triton.reply.deltas import ReplyText
from kimi_triton.reply.text import TextDecoder


class ReplyParser:
    """Stop strings apply to the answer alone: one met while thinking would leave no answer."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._open, self._close = tokenizer.markers.get("<think>"), tokenizer.markers.get("</think>")
        self._reasoning, self._content = TextDecoder(tokenizer), TextDecoder(tokenizer, stop)
        # Kimi's prompt opens the reasoning; Qwen3 opens it itself, with its first token.
        visible = (token for token in reversed(prompt_ids) if not tokenizer.token_bytes(token).isspace())
        self._thinking = next(visible, -1) == self._open
        self._at_start = True

    @property
    def stopped(self) -> bool:
        return self._content.stopped

    def push(self, token_id: int) -> ReplyText:
        at_start, self._at_start = self._at_start, False
        if at_start and token_id == self._open:
            self._thinking = True
            return ReplyText()
        if not self._thinking:
            return ReplyText(content=self._content.push(token_id))
        if token_id == self._close:
            self._thinking = False
            return ReplyText(reasoning=self._reasoning.flush())
        return ReplyText(reasoning=self._reasoning.push(token_id))

    def flush(self) -> ReplyText:
        return ReplyText(self._reasoning.flush(), self._content.flush())

    def finish_reason(self, engine_reason: str | None) -> str:
        """After `flush`: "length", "tool_calls" or "stop". `engine_reason` is None if a stop string ended it."""
        return "length" if engine_reason == "length" and not self.stopped else "stop"
