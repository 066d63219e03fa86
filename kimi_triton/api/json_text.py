"""JSON that any client can read, and that nothing further in can choke on."""

import json
import math
from collections.abc import Collection, Iterator
from typing import Any

MAX_JSON_DEPTH = 128
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels"

# ASCII only: some clients take U+2028 for the end of an event.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def decode_object(text: str | bytes | bytearray) -> dict[str, Any]:
    """Raises ValueError with the reason. Python's parser alone lets in NaN, 1e999 and lone surrogates."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    for depth, level in enumerate(_levels(value)):
        if depth > MAX_JSON_DEPTH:
            raise ValueError(_TOO_DEEP)
        for item in level:
            if type(item) is float and not math.isfinite(item):
                raise ValueError("NaN and infinity are not JSON numbers")
            if type(item) is str and not item.isascii():
                try:
                    item.encode()
                except UnicodeEncodeError as error:
                    raise ValueError(f"U+{ord(item[error.start]):04X} is a lone surrogate") from None
    return value


def count_characters(value: Any, skip: Collection[str] = ()) -> int:
    """Strings and keys count their length, and anything else one. Fields named in `skip` do not count."""
    return sum(len(item) if type(item) is str else 1 for level in _levels(value, skip) for item in level)


def holds_type(value: Any, types: tuple[str, ...]) -> bool:
    """Whether any object within has one of these as its "type"."""
    return any(type(item) is dict and item.get("type") in types for level in _levels(value) for item in level)


def _levels(value: Any, skip: Collection[str] = ()) -> Iterator[list[Any]]:
    """The keys and values at each depth in turn."""
    level = [value]
    while level:
        yield level
        below: list[Any] = []
        for item in level:
            if type(item) is list:
                below += item
            elif type(item) is dict:
                below += (each for pair in item.items() if pair[0] not in skip for each in pair)
        level = below
