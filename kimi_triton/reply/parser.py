"""Divides a reply into reasoning and answer. It goes by token ids, so a spelled-out marker is only text."""

from collections.abc import Sequence
from dataclasses import dataclass

from kimi_triton.prompt import Tokenizer
from kimi_triton.reply.text import TextDecoder


@dataclass(frozen=True)
class ReplyText:
    reasoning: str = ""
    content: str = ""

    def __add__(self, later: "ReplyText") -> "ReplyText":
        return ReplyText(self.reasoning + later.reasoning, self.content + later.content)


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
