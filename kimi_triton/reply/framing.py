"""Text that surrounds a marker and is no part of the reply, such as the newline before Qwen3's `<tool_call>`."""

import re
from dataclasses import dataclass

from kimi_triton.reply.calls import SECTION_BEGIN, SECTION_END

_MAX_FRAME_CHARS = 64


@dataclass(frozen=True)
class Frame:
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # finds it, or its start, at the end of a text


def _frame(whole: str, *starts: str) -> Frame:
    return Frame(re.compile(whole), re.compile(rf"(?:{'|'.join((whole, *starts))})\Z"))


# Kimi sometimes writes the section markers in the singular. Those are not tokens, so they arrive in pieces.
_SECTIONS = [SECTION_BEGIN, *(marker.replace("calls", "call") for marker in (SECTION_BEGIN, SECTION_END))]
SECTION = _frame(
    rf"(?:{'|'.join(map(re.escape, _SECTIONS))})\s{{0,16}}",
    *sorted({re.escape(marker[:end]) for marker in _SECTIONS[1:] for end in range(1, len(marker))}),
)
NEWLINES = _frame(r"\n{1,2}")


class FramedText:
    """Holds back what may be a frame, until the next token shows whether it was one."""

    def __init__(self, frame: Frame | None) -> None:
        self._frame, self._held = frame, ""
        self.skip = ""  # characters to leave out until another comes

    def write(self, text: str) -> str:
        if self.skip and (text := text.lstrip(self.skip)):
            self.skip = ""
        if self._frame is None:
            return text
        text = self._held + text
        begun = self._frame.begun.search(text, max(0, len(text) - _MAX_FRAME_CHARS))
        self._held = begun[0] if begun else ""
        return text.removesuffix(self._held)

    def flush(self, drop_frame: bool) -> str:
        held, self._held = self._held, ""
        return "" if drop_frame and self._frame and self._frame.whole.fullmatch(held) else held
