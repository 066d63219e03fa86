"""Whether a reply begins inside its reasoning. The parser, the grammar and the budget all go by this."""

from collections.abc import Sequence
from enum import Enum, auto

from kimi_triton.prompt.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"
SWITCHES = ("thinking", "enable_thinking")  # one switch, as Kimi's templates and Qwen3's spell it


class Thinking(Enum):
    UNDER_WAY = auto()  # Kimi's prompt opens the reasoning
    POSSIBLE = auto()  # Qwen3 opens it itself, with its first token
    OVER = auto()


def thinking_after(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Thinking:
    """The prompt's last marker decides. One that was typed in a message is not a marker."""
    if OPEN not in tokenizer.markers or CLOSE not in tokenizer.markers:
        return Thinking.OVER
    marker_ids = set(tokenizer.markers.values())
    last = next((token_id for token_id in reversed(prompt_ids) if token_id in marker_ids), None)
    if last == tokenizer.markers[OPEN]:
        return Thinking.UNDER_WAY
    return Thinking.OVER if last == tokenizer.markers[CLOSE] else Thinking.POSSIBLE
