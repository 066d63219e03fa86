"""Draws timed kernels against the device's two limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from kimi_triton.errors import StartupError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TERA = 1e12
MARKERS = "os^DvPX"  # seven against ten colours, so that no two operations look alike
LABEL_OFFSETS = [(x, y) for y in (-3, -13, 7, -23, 17, -33) for x in (7, -7)]  # in points, best first


@dataclass(frozen=True)
class Point:
    operation: str
    label: str
    bytes: int
    flops: int
    seconds: float


def draw_roofline(
    points: Sequence[Point], bytes_per_second: float, flops_per_second: float, title: str, path: Path
) -> None:
    """Write the chart, in the format that the path's suffix names."""
    figure = roofline_figure(points, bytes_per_second, flops_per_second, title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def roofline_figure(
    points: Sequence[Point], bytes_per_second: float, flops_per_second: float, title: str
) -> "Figure":
    """A point with no bytes, FLOPs or time has no place on logarithmic axes, and is named under the chart."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise StartupError("The roofline chart needs matplotlib: pip install 'kimi-triton[plot]'.") from error

    places = {
        point: (point.flops / point.bytes, point.flops / point.seconds / TERA)
        for point in points
        if min(point.bytes, point.flops, point.seconds) > 0
    }
    figure = Figure(figsize=(11, 7), dpi=150, layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", title=title)
    axes.set(xlabel="Useful FLOPs per byte that must move", ylabel="Useful TFLOP/s")
    axes.grid(alpha=0.25)

    ridge = flops_per_second / bytes_per_second
    intensities = [ridge, *(x for x, _ in places.values())]
    corners = [min(intensities) / 3, ridge, max(intensities) * 3]
    roof = [min(x * bytes_per_second, flops_per_second) / TERA for x in corners]
    limits = f"{bytes_per_second / TERA:.3g} TB/s, {flops_per_second / TERA:.3g} TFLOP/s"
    axes.plot(corners, roof, color="black", label=limits)
    axes.set_xlim(corners[0], corners[-1])
    for operation, marker in zip(dict.fromkeys(point.operation for point in places), cycle(MARKERS)):
        xs, ys = zip(*(place for point, place in places.items() if point.operation == operation), strict=True)
        axes.plot(xs, ys, marker, label=operation, markeredgecolor="white", markersize=8)
    figure.legend(loc="outside right upper", frameon=False)
    if left_out := sorted({point.operation for point in points if point not in places}):
        figure.supxlabel(f"Not drawn where FLOPs, bytes or time are zero: {', '.join(left_out)}", fontsize=8)
    _label(figure, places)
    return figure


def _label(figure: "Figure", places: dict[Point, tuple[float, float]]) -> None:
    """Put each label where it covers the fewest markers and earlier labels."""
    from matplotlib.transforms import Bbox

    figure.draw_without_rendering()
    axes = figure.axes[0]
    colours = {line.get_label(): line.get_color() for line in axes.lines}
    taken = [Bbox(axes.transData.transform([place, place])).padded(6) for place in places.values()]  # pixels
    for point, place in places.items():
        text = axes.annotate(
            point.label, place, (0, 0), textcoords="offset points", fontsize=7, color=colours[point.operation]
        )
        text.set_in_layout(False)
        boxes = {}
        for offset in LABEL_OFFSETS:
            text.set(position=offset, ha="left" if offset[0] > 0 else "right")
            boxes[offset] = text.get_window_extent()
        best = min(LABEL_OFFSETS, key=lambda offset: boxes[offset].count_overlaps(taken))
        text.set(position=best, ha="left" if best[0] > 0 else "right")
        taken.append(boxes[best])
