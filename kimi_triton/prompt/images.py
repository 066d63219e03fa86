"""From a data URL to 8-bit RGB at the size that Moonshot's processor would choose."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps

from kimi_triton.errors import RequestError, StartupError
from kimi_triton.prompt.chat import ImagePart
from kimi_triton.prompt.files import read_settings

# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class ImageRule:
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    max_patches: int  # aimed at, but padding can pass it
    max_patches_per_side: int

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """The (width, height) to resize to. Nothing is enlarged."""
        patches = max(1, width // self.patch) * max(1, height // self.patch)
        side = self.max_patches_per_side * self.patch
        scale = min(1.0, math.sqrt(self.max_patches / patches), side / width, side / height)
        return max(1, int(width * scale)), max(1, int(height * scale))

    def count_tokens(self, width: int, height: int) -> int:
        """For an image of this size before resizing."""
        return math.prod(math.ceil(side / (self.patch * self.merge)) for side in self.fit(width, height))


def load_image_rule(folder: Path) -> ImageRule | None:
    path = folder / "preprocessor_config.json"
    settings = read_settings(path).get("media_proc_cfg")
    if settings is None:
        return None
    if settings.get("fixed_output_tokens") is not None:
        raise StartupError(f"{path} sets fixed_output_tokens, which is not supported.")
    keys = ("patch_size", "merge_kernel_size", "in_patch_limit", "patch_limit_on_one_side")
    for key in keys:
        if not isinstance(settings.get(key), int) or settings[key] < 1:
            raise StartupError(f"{path} needs a positive integer for media_proc_cfg.{key}.")
    return ImageRule(*(settings[key] for key in keys))


class ImageFile:
    """An image whose header is read and whose pixels are not, so that its cost is known before it is paid."""

    def __init__(self, part: ImagePart, rule: ImageRule) -> None:
        self._where, self._rule = part.where, rule
        self._data = _read_data_url(part)
        with self._open() as image:
            self.num_tokens = rule.count_tokens(*image.size)  # the same for any EXIF orientation

    def decode(self) -> np.ndarray:
        """uint8 [1, height, width, 3]: upright and resized, but not padded."""
        with self._open() as image:
            ImageOps.exif_transpose(image, in_place=True)
            resized = _to_rgb(image).resize(self._rule.fit(*image.size), Image.Resampling.BICUBIC)
        if self._rule.count_tokens(*image.size) != self.num_tokens:
            raise RequestError(f"{self._where} is not the size that its header states.", self._where)
        return np.array(resized)[None]

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=_FORMATS) as image:
                yield image
        except Image.UnidentifiedImageError:
            message = f"{self._where} is not an image in any of the formats {', '.join(_FORMATS)}."
            raise RequestError(message, self._where) from None
        except Exception as error:  # Pillow's readers raise many kinds on a damaged file
            raise RequestError(f"{self._where} cannot be decoded: {error}", self._where) from error


def _read_data_url(part: ImagePart) -> bytes:
    """The stated media type is ignored: the file's own header is more often right."""
    header, _, payload = part.url.strip().partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise RequestError(f"{part.where} must be a data URL, as in data:image/png;base64,...", part.where)
    digits = "".join(unquote(payload).split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RequestError(f"{part.where} is not valid base64.", part.where) from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
