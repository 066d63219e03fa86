"""From a part's URL to the bytes of its file. A stated media type is ignored: the file's own header decides."""

import binascii
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from kimi_triton.prompt.media.fetch import fetch, join_within, too_large
from kimi_triton.prompt.media.options import MediaOptions
from kimi_triton.prompt.media.parts import MediaPart

_STANDARD_DIGITS = bytes.maketrans(b"-_", b"+/")
_CHARACTERS_AT_ONCE = 1 << 18  # a millisecond's worth, during which no other thread runs


def scheme_of(part: MediaPart) -> str:
    return "data" if part.type == "image_embeds" else part.source[:64].lstrip().partition(":")[0].lower()


def read_source(part: MediaPart, options: MediaOptions) -> bytes:
    scheme, limits = scheme_of(part), options.limits(part.kind)
    if scheme in ("http", "https"):
        return fetch(part, limits, options.domains)
    if scheme == "file":
        return _read_file(part, options.local_folder, limits.max_bytes)
    if scheme != "data":
        raise part.error("must be a data URL, as in data:image/png;base64,..., or an http, https or file URL")
    return join_within(part, _read_data(part), limits.max_bytes)


def in_runs(text: str, start: int = 0) -> Iterator[bytes]:
    """As UTF-8, in runs that split no percent escape. One copy of a video's URL would stop every stream."""
    while start < len(text):
        end = start + _CHARACTERS_AT_ONCE
        end = max(text.find("%", end - 2, end), 0) or end
        yield text[start:end].encode(errors="surrogatepass")
        start = end


def _read_data(part: MediaPart) -> Iterator[bytes]:
    comma = part.source.find(",")
    if comma < 0 and part.type != "image_embeds":
        raise part.error("has no comma before its data, as in data:image/png;base64,...")
    runs = map(unquote_to_bytes, in_runs(part.source, comma + 1))
    is_base64 = comma < 0 or part.source[:comma].rstrip().lower().endswith("base64")
    return _decode_base64(part, runs) if is_base64 else runs


def _decode_base64(part: MediaPart, runs: Iterable[bytes]) -> Iterator[bytes]:
    """Wrapped or not, padded or not, in either alphabet."""
    digits = b""
    try:
        for run in runs:
            digits += run.translate(_STANDARD_DIGITS, b" \t\r\n")
            whole = len(digits.rstrip(b"=")) // 4 * 4
            yield binascii.a2b_base64(digits[:whole], strict_mode=True)
            digits = digits[whole : whole + 4]  # any more than these are padding
        digits = digits.rstrip(b"=")
        yield binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise part.error("is not valid base64") from None


def _read_file(part: MediaPart, folder: Path | None, max_bytes: int) -> bytes:
    if folder is None:
        raise part.error("is a local file, and the server was started without --allowed-local-media-path")
    try:
        url = urlsplit(part.source.strip(), allow_fragments=False)
        path = Path(os.path.realpath(unquote(url.path)))
        # Before anything that would tell whether the file exists.
        is_allowed = url.netloc in ("", "localhost") and url.path[:1] == "/" and path.is_relative_to(folder)
        if is_allowed and path.is_file() and path.stat().st_size <= max_bytes:
            return path.read_bytes()
    except ValueError:
        raise part.error("is not a valid URL") from None
    except OSError as error:
        raise part.error(f"cannot be read: {error.strerror}") from None
    if not is_allowed:
        raise part.error("is not under --allowed-local-media-path")
    raise too_large(part, max_bytes) if path.is_file() else part.error("does not name a file")
