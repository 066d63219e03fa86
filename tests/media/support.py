"""Files as cameras and browsers write them, made here with Pillow and PyAV."""

import base64
import io
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from kimi_kernels import reference
from kimi_triton.model.vision import resize_clip
from kimi_triton.prompt.media import MediaLoader, MediaOptions, read_part
from kimi_triton.prompt.media.rules import ImageRule, VideoRule
from kimi_triton.settings import Settings

IMAGE_RULE = ImageRule(patch=14, merge=2, max_patches=16384, max_patches_per_side=512)
VIDEO_RULE = VideoRule(ImageRule(patch=14, merge=2, max_patches=4096, max_patches_per_side=512))
HIDDEN = 8


def make_loader(image_rule=IMAGE_RULE, video_rule=VIDEO_RULE, **settings):
    return MediaLoader(0, HIDDEN, image_rule, video_rule, MediaOptions.from_settings(Settings(**settings)))


def picture(height=48, width=80):
    """Smooth, so that lossy formats keep it, and unlike itself when turned, mirrored or with channels swapped."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return (255 * np.stack((x, y * y, 0.2 + 0.6 * (1 - x) * (1 - y)), axis=-1)).astype(np.uint8)


def saved(image, file_format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, file_format, **options)
    return file.getvalue()


def as_url(data):
    return (
        data
        if isinstance(data, str)
        else f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    )


def image_part(data):
    return {"type": "image_url", "image_url": {"url": as_url(data)}}


def video_part(data, **fields):
    return {"type": "video_url", "video_url": {"url": as_url(data), **fields}}


def open_parts(loader, *parts, **options):
    return loader.open([read_part(part, f"part {index}") for index, part in enumerate(parts)], **options)


def load(loader, *parts, **options):
    return loader.decode(open_parts(loader, *parts, **options))


def final_pixels(media):
    """uint8 [frames, height, width, 3], as they are cut into patches."""
    return resize_clip(reference, media.frames, media.size, torch.device("cpu")).numpy()


def numbered(index, height=32, width=80):
    """A frame that shows its index in ten black or white bars, which survive any codec."""
    bars = 255 * (index >> np.arange(10) & 1).astype(np.uint8)
    return np.tile(bars.repeat(width // 10)[None, :, None], (height, 1, 3))


def number_of(frame):
    middles = frame[len(frame) // 2, frame.shape[1] // 20 :: frame.shape[1] // 10, 1]
    return int((middles > 127) @ (1 << np.arange(10)))


def video(
    frames, rate=30, container="mp4", codec="libx264", pixels="yuv420p", times=None, prepare=None, **muxing
):
    """`times` are in milliseconds. `prepare` is given the stream before the first frame."""
    av = pytest.importorskip("av")
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=muxing) as output:
        stream = output.add_stream(codec, rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.thread_count = pixels, 1
        stream.codec_context.time_base = tick = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), "rgb24")
            frame = frame.reformat(format=pixels, dst_colorspace="itu709" if stream.colorspace == 1 else None)
            frame.pts, frame.time_base = index if times is None else times[index], tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()
