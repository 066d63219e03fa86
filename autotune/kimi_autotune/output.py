"""Tables for people and JSON for programs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from kimi_kernels.tiles import Tiles


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Columns are the rows' keys, less those that are None throughout."""
    names = [
        name
        for name in dict.fromkeys(key for row in rows for key in row)
        if any(row.get(name) is not None for row in rows)
    ]
    cells = [names, *(["-" if row.get(name) is None else str(row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def write_json(path: Path | None, document: Mapping[str, Any]) -> None:
    if path is not None:
        path.write_text(json.dumps(document, indent=1) + "\n")


def describe_tiles(tiles: Tiles) -> str:
    """Such as "8x64x128 swap warps=4 stages=3", leaving out defaults."""
    changed = {
        each.name: getattr(tiles, each.name)
        for each in fields(tiles)[3:]
        if each.compare and getattr(tiles, each.name) != each.default
    }
    extras = (name if value is True else f"{name}={value}" for name, value in changed.items())
    return " ".join([f"{tiles.m}x{tiles.n}x{tiles.k}", *extras])


def describe_call(row: Mapping[str, Any]) -> str:
    return row["operation"] + (f" ({row['form']})" if row["form"] else "")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
