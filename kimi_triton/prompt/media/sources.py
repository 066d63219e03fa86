"""From a part's URL to the bytes of its file. A stated media type is ignored: the file's own header decides."""

import binascii
import os
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from kimi_triton.prompt.media.fetch import fetch, too_large
from kimi_triton.prompt.media.options import MediaOptions
from kimi_triton.prompt.media.parts import MediaPart

_STANDARD_DIGITS = bytes.maketrans(b"-_", b"+/")
_DIGITS_AT_ONCE = 1 << 18  # a millisecond's worth, during which no other thread runs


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
    header, comma, payload = part.source.partition(",")
    if not comma and part.type == "image_embeds":
        header, payload = ";base64", header
    if not header.rstrip().lower().endswith("base64"):
        data = unquote_to_bytes(payload.encode(errors="replace"))
    else:
        data = _decode_base64(part, payload)
    if len(data) > limits.max_bytes:
        raise too_large(part, limits.max_bytes)
    return data


def _decode_base64(part: MediaPart, payload: str) -> bytes:
    """Wrapped or not, padded or not, in either alphabet, and perhaps escaped for a URL."""
    try:
        text = (unquote(payload) if "%" in payload else payload).encode("ascii")
        digits = text.translate(_STANDARD_DIGITS, b" \t\r\n").rstrip(b"=")
        runs = (digits[start : start + _DIGITS_AT_ONCE] for start in range(0, len(digits), _DIGITS_AT_ONCE))
        return b"".join(binascii.a2b_base64(run + b"=" * (-len(run) % 4), strict_mode=True) for run in runs)
    except ValueError:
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
