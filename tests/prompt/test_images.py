import numpy as np
import pytest
from PIL import ExifTags, Image

from kimi_triton.errors import RequestError
from kimi_triton.prompt.chat import ImagePart
from kimi_triton.prompt.images import ImageFile, ImageRule, load_image_rule
from tests.support.server import data_url

KIMI_RULE = ImageRule(patch=14, merge=2, max_patches=16384, max_patches_per_side=512)
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 61, 3), dtype=np.uint8)
PICTURE = Image.fromarray(PIXELS)


def decode(url, rule=KIMI_RULE):
    return ImageFile(ImagePart(url, "the part"), rule).decode()[0]


@pytest.mark.parametrize(
    ("size", "resized", "tokens"),
    [
        ((1, 1), (1, 1), 1),
        ((640, 480), (640, 480), 414),
        ((1920, 1080), (1920, 1080), 2691),
        ((4032, 3024), (2069, 1551), 4144),
        ((3000, 3000), (1794, 1794), 4225),
        ((10000, 100), (7168, 71), 768),
    ],
)
def test_moonshot_sizes(size, resized, tokens):
    assert (KIMI_RULE.fit(*size), KIMI_RULE.count_tokens(*size)) == (resized, tokens)


def test_the_rule_comes_from_the_checkpoint(shared_data, tmp_path):
    published = shared_data / "models/Kimi-K2.6/preprocessor_config.assembled.json"
    (tmp_path / "preprocessor_config.json").symlink_to(published)
    assert load_image_rule(tmp_path) == KIMI_RULE


def test_shrinking_is_pillow_bicubic():
    expected = PICTURE.resize((30, 20), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(decode(data_url(PICTURE), ImageRule(14, 2, 2, 512)), expected)


def test_other_spellings_of_a_data_url():
    payload = data_url(PICTURE).split(",")[1]
    wrapped = "\r\n".join(payload[start : start + 76] for start in range(0, len(payload), 76))
    url_safe = payload.rstrip("=").replace("+", "-").replace("/", "_")
    for digits in (payload, wrapped, url_safe, payload.replace("+", "%2B")):
        np.testing.assert_array_equal(decode(f"data:image/jpeg;base64,{digits}"), PIXELS)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_exif_orientation_is_applied(file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown turned clockwise
    url = data_url(Image.fromarray(np.rot90(PIXELS)), file_format, exif=exif)
    np.testing.assert_array_equal(decode(url), PIXELS)


def test_other_modes_become_rgb():
    grey = PIXELS[..., :1].repeat(3, axis=2)
    np.testing.assert_array_equal(decode(data_url(Image.fromarray(PIXELS[..., 0]))), grey)
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    np.testing.assert_array_equal(decode(data_url(deep)), grey)
    np.testing.assert_array_equal(decode(data_url(PICTURE.convert("CMYK"), "TIFF")), PIXELS)
    assert decode(data_url(Image.new("RGBA", (1, 1), (255, 0, 0, 0)))).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("picture.png", "must be a data URL"),
        ("data:image/png;base64,é!", "not valid base64"),
        ("data:image/png;base64,aGVsbG8=", "not an image"),
        (data_url(PICTURE)[:2002], "truncated"),
    ],
    ids=range(4),
)
def test_a_bad_image_names_its_part_and_the_cause(url, cause):
    with pytest.raises(RequestError, match=f"the part .*{cause}"):
        decode(url)
