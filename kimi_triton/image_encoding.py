"""The work of `LLM.encode_images`: from images to `image_embeds` parts that another server can take."""

import base64
import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save

from kimi_triton.engine.running.encoder import Encoder
from kimi_triton.errors import RequestError
from kimi_triton.prompt.media import MediaLoader, MediaPart
from kimi_triton.prompt.media.embeddings import EMBEDDINGS, GRID

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@torch.inference_mode()
def encode_images(images: Any, loader: MediaLoader | None, encoder: Encoder) -> list[dict[str, str]]:
    if loader is None:
        raise RequestError("This model takes only text.", "images")
    is_list = isinstance(images, Sequence) and not isinstance(images, str | bytes)
    parts = []
    for index, image in enumerate(images if is_list else [images]):  # one at a time, which bounds the memory
        where = f"images[{index}]"
        (media,) = loader.decode(loader.open([MediaPart("image_url", _to_url(image, where), where)]))
        rule = loader.image_rule
        assert rule is not None and media.size is not None
        grid = [1, *(-(-side // (rule.patch * rule.merge)) * rule.merge for side in media.size)]
        file = save({EMBEDDINGS: encoder.encode([media])[0].cpu(), GRID: torch.tensor(grid)})
        parts.append({"type": "image_embeds", "image_embeds": base64.b64encode(file).decode()})
    return parts


def _to_url(image: Any, where: str) -> str:
    """Every form goes the way of a request's file, and so gives the same pixels."""
    if isinstance(image, str):
        return image
    if isinstance(image, PathLike):
        image = Path(image).read_bytes()
    elif isinstance(image, Image.Image):
        file = io.BytesIO()
        image.save(
            file, "PNG" if image.mode in _PNG_MODES else "TIFF", exif=image.getexif(), compress_level=1
        )
        image = file.getvalue()
    if not isinstance(image, bytes):
        kind = type(image).__name__
        raise RequestError(f"{where} must be a URL, a Path, bytes or a Pillow image, not a {kind}.", where)
    return f"data:;base64,{base64.b64encode(image).decode()}"
