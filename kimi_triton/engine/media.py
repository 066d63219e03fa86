"""An image or a clip on its way to the vision tower: plain data, with no torch."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kimi_triton.config import VisionConfig


@dataclass(frozen=True, eq=False)
class Media:
    """An image or a clip, and the run of placeholder tokens that its embeddings replace."""

    frames: np.ndarray  # uint8 [frames, height, width, 3], resized but not padded
    start: int
    num_tokens: int

    @cached_property
    def key(self) -> bytes:
        """Equal only for media with equal embeddings."""
        digest = hashlib.sha256(repr(self.frames.shape).encode())
        digest.update(np.ascontiguousarray(self.frames).data)
        return digest.digest()

    @property
    def cost(self) -> int:
        """The vision tower's work, in merged blocks of patches."""
        return len(self.frames) * self.num_tokens

    def problem(self, vision: VisionConfig) -> str | None:
        """Why this tower cannot take it, as the end of a sentence."""
        frames = self.frames
        is_pixels = isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.size > 0
        if not is_pixels or frames.shape[3:] != (3,):
            return "must be a non-empty uint8 array of [frames, height, width, 3]"
        if len(frames) > vision.max_frames:
            return f"has {len(frames)} frames, and a clip holds at most {vision.max_frames}"
        block = vision.patch_size * vision.merge
        count = math.prod(-(-side // block) for side in frames.shape[1:3])
        return None if self.num_tokens == count else f"makes {count} tokens, not {self.num_tokens}"

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The form in which it crosses between ranks."""
        return {"frames": self.frames, "place": np.array([self.start, self.num_tokens])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(arrays["frames"], *arrays["place"].tolist())
