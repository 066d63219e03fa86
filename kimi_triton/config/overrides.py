"""Lays `--hf-overrides` over a config, and refuses a key that would be dropped unnoticed."""

from collections.abc import Mapping
from typing import Any

from kimi_triton.errors import StartupError

_PARTS = ("text_config", "vision_config", "rope_parameters")  # objects whose keys are often given a level up


def merged(stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(stated)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(stated.get(key), Mapping)
        values[key] = merged(stated[key], value) if nested else value
    return values


def refuse_strays(
    stated: Mapping[str, Any], overrides: Mapping[str, Any], consulted: set[str], path: str = ""
) -> None:
    """A stray key is misplaced or misspelt. `consulted` holds the path of every key that was read."""
    for key, value in overrides.items():
        name = f"{path}{key}"
        removes_nothing = value is None and key not in stated
        if name not in consulted or removes_nothing:
            for part in _PARTS:
                inner = stated.get(part)
                if f"{path}{part}.{key}" in consulted and isinstance(inner, Mapping):
                    raise StartupError(f"--hf-overrides sets {name}, which belongs inside {path}{part}.")
        if name not in consulted and key not in stated:
            raise StartupError(f"--hf-overrides sets {name}, which this model does not read.")
        if isinstance(value, Mapping) and isinstance(stated.get(key), Mapping):
            refuse_strays(stated[key], value, consulted, f"{name}.")
