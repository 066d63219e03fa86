import sys
from itertools import combinations

import pytest
from PIL import Image

from kimi_autotune.roofline import Point, draw_roofline, roofline_figure
from kimi_triton.errors import StartupError

pytest.importorskip("matplotlib")

POINTS = [
    Point("moe", "1 token", 10**7, 4 * 10**7, 1e-5),
    Point("moe", "8192 tokens", 10**9, 5 * 10**11, 1e-3),
    Point("mla_decode", "1 x 8K", 10**7, 15 * 10**7, 1e-5),
]


def test_points_and_roof_lie_where_the_figures_put_them():
    roof, moe, decode = roofline_figure(POINTS, 3e12, 6e14, "A card").axes[0].lines
    assert roof.get_xydata().ravel() == pytest.approx([4 / 3, 4, 200, 600, 1500, 600])
    assert moe.get_xydata().ravel() == pytest.approx([4, 4, 500, 500])
    assert decode.get_xydata().ravel() == pytest.approx([15, 15])


def test_labels_of_close_points_do_not_overlap():
    close = [Point("moe", f"{n} tokens", 10**7, 4 * 10**7 + n, 1e-5) for n in range(5)]
    boxes = [text.get_window_extent() for text in roofline_figure(close, 3e12, 6e14, "").axes[0].texts]
    assert len(boxes) == 5
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_a_point_without_flops_is_named_instead_of_drawn():
    figure = roofline_figure([Point("pack_patches", "1 image", 100, 0, 1e-5)], 3e12, 6e14, "")
    assert len(figure.axes[0].lines) == 1
    assert "pack_patches" in figure.get_supxlabel()


def test_writes_a_picture_into_a_new_folder(tmp_path):
    draw_roofline(POINTS, 3e12, 6e14, "A card", path := tmp_path / "charts" / "roofline.png")
    with Image.open(path) as picture:
        assert (picture.format, picture.size) == ("PNG", (1650, 1050))


def test_missing_matplotlib_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(StartupError, match=r"kimi-triton\[plot\]"):
        draw_roofline(POINTS, 3e12, 6e14, "", tmp_path / "roofline.png")
