"""An image that was encoded elsewhere: a safetensors file of its embeddings and their grid. Never a pickle."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors

from kimi_triton.prompt.media.parts import MediaFile, MediaPart
from kimi_triton.records.media import Media

EMBEDDINGS, GRID = "image_embeds", "grid_thw"  # [tokens, hidden], and (1, rows, columns) in patches
_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_INTEGERS = {"I64": "<i8", "I32": "<i4"}


class EmbeddingsFile(MediaFile):
    def __init__(self, part: MediaPart, data: bytes, merge: int, hidden_size: int) -> None:
        self._part = part
        try:
            tensors = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError:
            raise part.error(
                "is not a whole safetensors file; what torch.save writes is never read"
            ) from None
        if tensors.keys() != {EMBEDDINGS, GRID}:
            raise part.error(f"must hold the two tensors {EMBEDDINGS} and {GRID}")
        grid = self._array(tensors, GRID, _INTEGERS).ravel().tolist()
        if len(grid) != 3 or grid[0] != 1 or any(side < 1 or side % merge for side in grid[1:]):
            raise part.error(f"needs a {GRID} of 1, rows and columns, the last two multiples of {merge}")
        self.clip_tokens = math.prod(grid) // merge**2
        if (shape := tensors[EMBEDDINGS]["shape"]) != [self.clip_tokens, hidden_size]:
            raise part.error(
                f"has the shape {shape}, where its grid needs [{self.clip_tokens}, {hidden_size}]"
            )
        self._stored = self._array(tensors, EMBEDDINGS, _FLOATS).reshape(shape)

    def _array(self, tensors: Mapping[str, Any], name: str, types: Mapping[str, str]) -> np.ndarray:
        if (stored := tensors[name]["dtype"]) not in types:
            raise self._part.error(f"has {name} as {stored}, which must be one of {', '.join(types)}")
        return np.frombuffer(tensors[name]["data"], types[stored])

    def decode(self, shrink: bool) -> list[Media]:
        stored = self._stored
        is_bfloat16 = stored.dtype.kind == "u"  # the upper half of a float32
        values = (
            (stored.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else stored.astype(np.float32)
        )
        if not np.isfinite(values).all():
            raise self._part.error("holds values that are not finite")
        return [Media(None, 0, self.clip_tokens, embeddings=values)]
