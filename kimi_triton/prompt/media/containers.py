"""Tells a video's container, and whether it is whole. FFmpeg reads a truncated one as a shorter video."""

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"styp", b"pnot")
_MATROSKA_HEADER, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def demuxer_for(data: bytes) -> str | None:
    if data[4:8] in _FIRST_BOXES:
        return "mov"
    if data.startswith(_MATROSKA_HEADER):
        return "matroska"
    return "gif" if data.startswith((b"GIF87a", b"GIF89a")) else None


def is_cut_short(data: bytes, demuxer: str) -> bool:
    try:
        return {"mov": _end_of_boxes, "matroska": _end_of_segment, "gif": _end_of_blocks}[demuxer](
            data
        ) > len(data)
    except IndexError:
        return True


def _end_of_boxes(data: bytes) -> int:
    """Where the last box that holds pictures or their index ends. Some phones append data that is no box."""
    at = end = 0
    while at + 8 <= len(data):
        size, name = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:  # 0 stands for the rest of the file
            break
        at += size
        if name in (b"mdat", b"moov", b"moof"):
            end = at
    return end


def _end_of_segment(data: bytes) -> int:
    """0 for a live recording, which states no length."""
    at = 0
    while True:
        name, width = data[at : at + 4], 9 - data[at + 4].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at + 4 : at + 4 + width]) & unknown
        at += 4 + width + size
        if name != _MATROSKA_HEADER:
            return at if name == _MATROSKA_SEGMENT and size != unknown else 0


def _end_of_blocks(data: bytes) -> int:
    """Where a GIF's last picture ends. The trailer after it is often left out."""

    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    at = 13 + palette(data[10])
    while (
        at < len(data) and data[at] in b"!,"
    ):  # an extension or a picture, then runs that each state a length
        at += 2 if data[at] == ord("!") else 11 + palette(data[at + 9])
        while data[at]:
            at += 1 + data[at]
        at += 1
    return at
