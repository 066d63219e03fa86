"""What a parser gives out: the next piece of a reply, in no protocol's shape."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True)
class CallDelta:
    """A piece of one tool call. Calls come one after another, and are never interleaved."""

    index: int  # counts this reply's calls from 0
    id: str | None = None  # on a call's first delta only, as is the name
    name: str | None = None
    arguments: str = ""  # the next piece of the JSON text


@dataclass(frozen=True)
class ReplyText:
    """False when it holds nothing."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[CallDelta, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)

    def split_open_call(self) -> tuple[str, "ReplyText"]:
        """Arguments that go on with a call begun earlier, and the rest, which the model wrote after them."""
        if self.calls and self.calls[0].name is None:
            return self.calls[0].arguments, ReplyText(self.reasoning, self.content, self.calls[1:])
        return "", self

    @staticmethod
    def join(pieces: Iterable["ReplyText"]) -> "ReplyText":
        """One delta for each call."""
        pieces = list(pieces)
        deltas = (delta for piece in pieces for delta in piece.calls)
        calls = (list(run) for _, run in groupby(deltas, key=lambda delta: delta.index))
        return ReplyText(
            "".join(piece.reasoning for piece in pieces),
            "".join(piece.content for piece in pieces),
            tuple(replace(run[0], arguments="".join(delta.arguments for delta in run)) for run in calls),
        )
