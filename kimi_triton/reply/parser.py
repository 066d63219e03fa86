"""Divides a reply into reasoning, answer and tool calls. It goes by token ids: a spelled-out marker is text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import whitespace

from kimi_triton.prompt import Tokenizer
from kimi_triton.prompt.history import call_id
from kimi_triton.prompt.thinking import CLOSE, OPEN, Thinking, thinking_after
from kimi_triton.reply.calls import (
    ARGUMENTS_BEGIN,
    KIMI,
    SECTION_BEGIN,
    SECTION_END,
    Calling,
    CallReader,
    JsonScanner,
    KimiCall,
    parse_json,
)
from kimi_triton.reply.deltas import CallDelta, ReplyText
from kimi_triton.reply.framing import NEWLINES, SECTION, FramedText
from kimi_triton.reply.text import StopStrings, utf8_decoder


@dataclass
class _Doubt:
    """What has come since a call's end marker appeared inside a JSON string.

    Either the arguments quote that marker, or the model forgot a closing quote. It was quoted if the call
    later ends as valid JSON. A grammar never lets this arise.
    """

    scanner: JsonScanner
    pieces: list[tuple[str, bool]] = field(default_factory=list)  # text, and whether it is a marker


class ReplyParser:
    """Stop strings apply to the answer alone: met while thinking or in a call, one would ruin the reply.

    Without `calling`, the markers of a call are text. The token that stopped the reply is not pushed.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        calling: Calling | None = None,
    ) -> None:
        self._tokenizer, self._calling, self._min_tokens = tokenizer, calling, min_tokens
        self._markers = {token_id: marker for marker, token_id in tokenizer.markers.items()}
        self._thinking = thinking_after(tokenizer, prompt_ids)
        self._utf8, self._stops, self._num_tokens = utf8_decoder(), StopStrings(stop), 0
        self.num_reasoning_tokens = 0  # its markers included
        # Other models put newlines round their markers, and their templates put them back.
        self._is_kimi = KIMI.begin in tokenizer.markers
        frame = SECTION if self._is_kimi else NEWLINES
        self._reasoning = FramedText(frame if calling or not self._is_kimi else None)
        self._content = FramedText(frame if calling else None)

        self._call: CallReader | None = None
        self._is_announced = False  # whether the open call has had its first delta
        self._num_calls = 0
        self._has_section = False
        self._doubt: _Doubt | None = None
        self._may_doubt = True  # only until one has come to nothing, which keeps the work linear
        self._out: list[ReplyText] = []

    @property
    def stopped(self) -> bool:
        return self.stop_text is not None

    @property
    def stop_text(self) -> str | None:
        return self._stops.found

    def push(self, token_id: int) -> ReplyText:
        self._num_tokens += 1
        was_thinking = self._thinking is Thinking.UNDER_WAY
        if marker := self._markers.get(token_id):
            self._read(self._utf8.decode(b"", final=True), False)
            self._read(marker, True)
        else:
            self._read(self._utf8.decode(self._tokenizer.token_bytes(token_id)), False)
        if self._thinking is Thinking.UNDER_WAY or (was_thinking and marker == CLOSE):
            self.num_reasoning_tokens += 1
        return self._take()

    def flush(self, engine_reason: str | None = None) -> ReplyText:
        """What is still held when the reply ends. Under "length", an unfinished call is not completed."""
        self._read(self._utf8.decode(b"", final=True), False)
        if self._doubt:
            self._settle(self._doubt, was_quoted=False)
        if self._call:
            self._close_call(self._call, cut_off=engine_reason == "length")
        self._end_prose(drop_frame=self._has_section or self._num_calls > 0)
        return self._take()

    def finish_reason(self, engine_reason: str | None) -> str:
        """After `flush`: "length", "tool_calls" or "stop". `engine_reason` is None if a stop string ended it."""
        if engine_reason == "length" and not self.stopped:
            return "length"
        return "tool_calls" if self._num_calls else "stop"

    def _take(self) -> ReplyText:
        out, self._out = self._out, []
        return out[0] if len(out) == 1 else ReplyText.join(out)

    def _read(self, text: str, is_marker: bool) -> None:
        if not text or self.stopped:
            return
        if self._thinking is Thinking.POSSIBLE:
            self._thinking = Thinking.UNDER_WAY if is_marker and text == OPEN else Thinking.OVER
            if self._thinking is Thinking.UNDER_WAY:
                self._reasoning.skip = "" if self._is_kimi else "\n"
                return
        if self._doubt:
            self._read_in_doubt(self._doubt, text, is_marker)
        elif self._call and is_marker:
            self._read_marker_in_call(self._call, text)
        elif self._call:
            self._give_arguments(self._call, self._call.feed(text))
        elif is_marker:
            self._read_marker_in_prose(text)
        else:
            self._write_prose(text)

    def _read_marker_in_prose(self, marker: str) -> None:
        is_thinking = self._thinking is Thinking.UNDER_WAY
        # Kimi often calls without closing its reasoning. Qwen3 does not, but often names its markers there.
        calling = self._calling if self._is_kimi or not is_thinking else None
        ends_section = marker == SECTION_END and self._has_section
        ends_calls = ends_section or (marker in (SECTION_END, CLOSE) and self._num_calls > 0)
        if marker == CLOSE and is_thinking:
            self._end_prose(drop_frame=not self._is_kimi)
            self._thinking = Thinking.OVER
            self._content.skip = "" if self._is_kimi else "\n"
        elif calling and marker == calling.format.begin:
            self._end_prose(drop_frame=True)
            if not self.stopped:
                self._thinking = Thinking.OVER
                self._call, self._is_announced = calling.format.reader(calling.declared), False
        elif calling and marker == SECTION_BEGIN:
            self._has_section = True
            self._write_prose(marker)  # held as a frame, and given out only if no call follows
        elif ends_calls:
            self._end_prose(drop_frame=True)
        elif not self._is_special(marker):
            self._write_prose(marker)

    def _read_marker_in_call(self, call: CallReader, marker: str) -> None:
        assert self._calling
        in_string, call_format = call.scanner.in_string, self._calling.format
        if marker == call_format.end:
            if in_string and self._may_doubt:
                self._doubt = _Doubt(replace(call.scanner))
                self._read(marker, True)
            else:
                self._close_call(call)
        elif in_string:
            self._read(marker, False)
        elif marker in (call_format.begin, SECTION_END):
            self._close_call(call)
            self._read(marker, True)
        elif marker == ARGUMENTS_BEGIN and isinstance(call, KimiCall) and call.name is None:
            call.end_header()
            self._give_arguments(call, "")
        elif not self._is_special(marker):
            self._read(marker, False)

    def _read_in_doubt(self, doubt: _Doubt, text: str, is_marker: bool) -> None:
        assert self._call and self._calling
        if is_marker and text == self._calling.format.end and not doubt.scanner.in_string:
            whole = "".join([*self._call.json, *(piece for piece, _ in doubt.pieces)])
            self._settle(doubt, was_quoted=parse_json(whole) is not None)
            self._read(text, True)
        else:
            doubt.scanner.scan(text)
            doubt.pieces.append((text, is_marker))

    def _settle(self, doubt: _Doubt, was_quoted: bool) -> None:
        self._doubt, self._may_doubt = None, was_quoted
        for text, is_marker in doubt.pieces:
            self._read(text, is_marker and not was_quoted)

    def _close_call(self, call: CallReader, cut_off: bool = False) -> None:
        self._give_arguments(call, call.close(cut_off))
        self._call, self._content.skip = None, whitespace
        self._read(call.leftover, False)

    def _give_arguments(self, call: CallReader, text: str) -> None:
        assert self._calling
        if call.name is not None and not self._is_announced:
            # The number is ours, not the model's, so that it is unique and the next prompt repeats it.
            new_id = call_id(call.name, self._calling.num_earlier + self._num_calls)
            self._out.append(ReplyText(calls=(CallDelta(self._num_calls, new_id, call.name, text),)))
            self._is_announced = True
            self._num_calls += 1
        elif text:
            self._out.append(ReplyText(calls=(CallDelta(self._num_calls - 1, arguments=text),)))

    def _write_prose(self, text: str) -> None:
        if self._thinking is Thinking.UNDER_WAY:
            self._out.append(ReplyText(reasoning=self._reasoning.write(text)))
        else:
            self._out.append(ReplyText(content=self._until_stop(self._content.write(text))))

    def _end_prose(self, drop_frame: bool) -> None:
        content = self._until_stop(self._content.flush(drop_frame)) + self._stops.flush()
        self._out.append(ReplyText(self._reasoning.flush(drop_frame), content))

    def _until_stop(self, text: str) -> str:
        return self._stops.write(text, self._num_tokens > self._min_tokens)

    def _is_special(self, marker: str) -> bool:
        return self._tokenizer.markers[marker] in self._tokenizer.special_ids
