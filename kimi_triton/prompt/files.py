"""The small settings files that sit beside a checkpoint's weights."""

import json
from pathlib import Path
from typing import Any

from kimi_triton.errors import StartupError


def read_settings(path: Path) -> dict[str, Any]:
    """The JSON object in a file that a checkpoint may leave out."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} is not readable JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return settings
