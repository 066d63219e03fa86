"""The grammar of a whole reply: free reasoning, then text, JSON or tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kimi_triton.prompt.thinking import CLOSE, OPEN, Thinking
from kimi_triton.reply.calls import ARGUMENTS_BEGIN, KIMI, SECTION_BEGIN, SECTION_END, CallFormat
from kimi_triton.reply.schemas import Rules, literal, write_rules


@dataclass(frozen=True)
class ReplyShape:
    thinking: Thinking
    call_format: CallFormat | None  # None if the markers of a call are only text
    functions: Sequence[tuple[str, Rules]]  # those that may be called, with their arguments' rules
    must_call: bool
    many_calls: bool
    answer: Rules | None  # None leaves the answer free


def write_grammar(shape: ReplyShape, markers: Mapping[str, int]) -> str:
    """Markers are named by token id. Free text is a range of ids, so it may hold anything, even broken UTF-8."""

    def token(marker: str) -> str:
        return f"<[{markers[marker]}]>"

    def anything_but(*banned: str) -> str:
        return f"<[^{','.join(str(markers[marker]) for marker in banned)}]>" if banned else "<[*]>"

    call_format, is_kimi = shape.call_format, shape.call_format is KIMI
    openers = [] if call_format is None else [call_format.begin, *([SECTION_BEGIN] if is_kimi else [])]
    bodies = {"GAP": r"/[ \n]{1,2}/", "NUMBER": "/[0-9]{1,6}/"}
    for rules in (shape.answer, *(rules for _, rules in shape.functions)):
        bodies |= rules.bodies if rules else {}

    if call_format and shape.functions:
        if is_kimi:
            divider = f"NUMBER GAP? {token(ARGUMENTS_BEGIN)} GAP?"
            each = [
                f"{literal(f'functions.{name}:')} divider {rules.root}" for name, rules in shape.functions
            ]
            bodies["divider"] = divider
        else:
            heads = (
                f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
                for name, _ in shape.functions
            )
            each = [
                f'{literal(head)} {rules.root} "}}"'
                for head, (_, rules) in zip(heads, shape.functions, strict=True)
            ]
        bodies["call"] = (
            f"{token(call_format.begin)} GAP? ({' | '.join(each)}) GAP? {token(call_format.end)} GAP?"
        )
        calls = "call+" if shape.many_calls else "call"
        bodies["section"] = f"{token(SECTION_BEGIN)} GAP? {calls} {token(SECTION_END)}?" if is_kimi else calls
        # A call that opens with no section marker is held to its schema too.
        bodies["calls"] = f"section | {calls} {token(SECTION_END)}?" if is_kimi else "section"
    may_call = "calls" in bodies

    is_free = not shape.must_call and shape.answer is None
    if is_free:
        ending = " calls?" if may_call else ""
        bodies["answer"] = f"{anything_but(*openers)}*{ending}"
        # Were `<think>` allowed to begin the answer, what follows it would be read both ways.
        unthought = (
            f"({anything_but(OPEN, *openers)} answer{' | calls' * may_call})?" if OPEN in markers else ""
        )
    else:
        choices = [shape.answer.root] if shape.answer and not shape.must_call else []
        unthought = " | ".join(choices + ["section"] * may_call)
        bodies["answer"] = unthought if is_kimi else f"GAP? ({unthought})"

    start = "answer"
    if shape.thinking is not Thinking.OVER:
        # Kimi may call from inside its reasoning. To Qwen3 the markers are only text there.
        endings = [f"{token(CLOSE)} answer", *["calls" if is_free else "section"] * (is_kimi and may_call)]
        bodies["thought"] = (
            f"{anything_but(CLOSE, *openers * is_kimi)}* ({' | '.join(endings)}){'?' * is_free}"
        )
        start = "thought" if shape.thinking is Thinking.UNDER_WAY else f"{token(OPEN)} thought | {unthought}"
    # Without forcing, the model keeps its own way of dividing the fixed text into tokens.
    return f'%llguidance {{"no_forcing": true}}\nstart: {start}\n{write_rules(bodies)}'
