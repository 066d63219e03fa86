"""A checkpoint's safetensors files, and what their headers say."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from kimi_triton.config.section import read_section
from kimi_triton.errors import StartupError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: BF16, I32


def read_headers(folder: Path) -> dict[str, Stored]:
    """Every tensor, file by file in stored order. No tensor's data is read."""
    stored: dict[str, Stored] = {}
    for file in _weight_files(folder):
        try:
            with safe_open(file, "pt") as shard:
                for name in shard.offset_keys():
                    if name in stored:
                        raise StartupError(
                            f"Tensor {name} is in both {stored[name].file.name} and {file.name}."
                        )
                    header = shard.get_slice(name)
                    stored[name] = Stored(file, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{file} is damaged or incomplete ({error}): download it again.") from None
    return stored


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX_FILE).exists():
        if (folder / SINGLE_FILE).exists():
            return [folder / SINGLE_FILE]
        raise StartupError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; --load-format dummy runs without weights."
        )
    weight_map = read_section(folder / INDEX_FILE).section("weight_map")
    names = sorted(set(map(str, weight_map.values.values())))
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise StartupError(f"{folder} lacks {len(missing)} of its {len(names)} shards: {some(missing)}.")
    return [folder / name for name in names]


def some(names: list[str]) -> str:
    """The first name, and a count of the others."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
