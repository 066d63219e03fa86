"""From token ids to text and reasoning, one token at a time."""

from kimi_triton.reply.parser import ReplyParser, ReplyText
from kimi_triton.reply.text import TextDecoder

__all__ = ["ReplyParser", "ReplyText", "TextDecoder"]
