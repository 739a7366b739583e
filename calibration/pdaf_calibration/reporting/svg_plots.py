"""Plots as inline SVG, so that a board needs no plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from pdaf_calibration.reporting.html import Html, join_markup, make_element

COLOURS = ("#1f6fc4", "#d9711a", "#18916b", "#a04bb3", "#c9394f", "#7a6a1f", "#2aa3b8", "#555f6d")
MUTED, GRID_COLOUR, TEXT_COLOUR, LIMIT_COLOUR = "#a9b2be", "#e9ecf1", "#1b2430", "#b92d2d"
COLOUR_RAMP = np.array([[240, 246, 253], [147, 190, 230], [44, 116, 189], [14, 52, 104]])
WIDTH, HEIGHT = 320, 215
LEFT, RIGHT, TOP, BOTTOM = 46, WIDTH - 12, 8, HEIGHT - 34
MAX_LABELLED_COLUMNS = 8


@dataclass(frozen=True)
class Series:
    x: ArrayLike
    y: ArrayLike
    colour: str = COLOURS[0]
    style: Literal["dots", "line", "both", "area"] = "both"
    label: str = ""


def make_step_series(
    x: ArrayLike, y: ArrayLike, end_x: float, colour: str = COLOURS[0], label: str = ""
) -> Series:
    """Return a line that holds each `y` from its `x` until the next, and the last until `end_x`."""
    return Series(np.append(np.repeat(x, 2)[1:], end_x), np.repeat(y, 2), colour, "line", label)


def _compute_ticks(values: np.ndarray, min_step: float = 0.0) -> np.ndarray:
    """Return evenly spaced round numbers that enclose `values`."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if high - low < 1e-9:
        low, high = low - 1, high + 1
    min_step = max((high - low) / 6, min_step)
    power = 10 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
    ticks = np.arange(math.floor(low / step + 0.05), math.ceil(high / step - 0.05) + 1)
    return np.asarray(ticks * float(step))


def _make_text(x: float, y: float, text: str, anchor: str = "middle", **attributes: object) -> Html:
    return make_element("text", text, x=x, y=y, text_anchor=anchor, **attributes)


def _make_svg(label: str, *parts: Html) -> Html:
    view_box = f"0 0 {WIDTH} {HEIGHT}"
    return make_element("svg", *parts, viewBox=view_box, role="img", aria_label=label)


def render_xy_plot(
    series: Sequence[Series], x_label: str, y_label: str, min_y_step: float = 0.0
) -> Html:
    """Return a plot and its legend. The y axis includes zero; non-finite points are omitted."""
    coordinates = [np.array([item.x, item.y], float).reshape(2, -1) for item in series]
    coordinates = [points[:, np.isfinite(points).all(axis=0)] for points in coordinates]
    all_x, all_y = np.hstack([np.empty((2, 0)), *coordinates])
    x_ticks, y_ticks = _compute_ticks(all_x), _compute_ticks(np.append(all_y, 0), min_y_step)

    def project_x(x: np.ndarray) -> np.ndarray:
        return np.asarray(LEFT + (x - x_ticks[0]) / np.ptp(x_ticks) * (RIGHT - LEFT))

    def project_y(y: np.ndarray) -> np.ndarray:
        return np.asarray(BOTTOM - (y - y_ticks[0]) / np.ptp(y_ticks) * (BOTTOM - TOP))

    centre_y = (TOP + BOTTOM) // 2
    parts = [
        _make_text((LEFT + RIGHT) / 2, HEIGHT - 4, x_label),
        _make_text(10, centre_y, y_label, transform=f"rotate(-90 10 {centre_y})"),
    ]
    for tick, x in zip(x_ticks, project_x(x_ticks), strict=True):
        parts.append(make_element("path", d=f"M{x:.1f} {TOP}V{BOTTOM}", stroke=GRID_COLOUR))
        parts.append(_make_text(x, BOTTOM + 14, f"{tick:g}"))
    for tick, y in zip(y_ticks, project_y(y_ticks), strict=True):
        stroke = GRID_COLOUR if tick else MUTED
        parts.append(make_element("path", d=f"M{LEFT} {y:.1f}H{RIGHT}", stroke=stroke))
        parts.append(_make_text(LEFT - 5, y + 4, f"{tick:g}", "end"))
    for item, (data_x, data_y) in zip(series, coordinates, strict=True):
        points = list(zip(project_x(data_x), project_y(data_y), strict=True))
        if item.style != "dots":
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            fill = f"{item.colour}66" if item.style == "area" else "none"
            style = {"fill": fill, "stroke": item.colour, "stroke_width": 1.5}
            parts.append(make_element("polyline", points=path, **style))
        if item.style in ("dots", "both"):
            radius = 2.6 if item.style == "dots" else 1.8
            dots = (make_element("circle", cx=x, cy=y, r=radius) for x, y in points)
            parts.append(make_element("g", *dots, fill=item.colour, fill_opacity=0.8))
    legend = (
        make_element("span", make_element("i", style=f"background:{item.colour}"), item.label)
        for item in series
        if item.label
    )
    plot = _make_svg(f"{y_label} against {x_label}", *parts)
    return join_markup(plot, make_element("div", *legend, class_="legend"))


def render_histogram(values: ArrayLike, x_label: str, limits: Sequence[float] = ()) -> Html:
    """Return a histogram of `values`, with a vertical line at each of `limits`."""
    samples = np.asarray(values, float)
    span = np.append(samples, limits)
    bin_count = min(max(round(2 * samples.size**0.5), 10), 30)
    counts, edges = np.histogram(samples, bin_count, (span.min(), span.max()))
    series = [Series(np.repeat(edges, 2), np.pad(np.repeat(counts, 2), 1), style="area")]
    series += [
        Series([limit] * 2, [0, int(counts.max())], LIMIT_COLOUR, "line") for limit in limits
    ]
    return render_xy_plot(series, x_label, "modules", min_y_step=1)


def render_heat_map(
    values: ArrayLike,
    number_format: str,
    label: str,
    min_range: tuple[float, ...] = (),
    marker: tuple[float, float] | None = None,
) -> Html:
    """Return a [row, column] map of the image, whose colour scale spans at least `min_range`.

    `marker` is a point, in fractions of the image from its centre.
    """
    cells = np.array(values, float)
    finite = np.append(cells[np.isfinite(cells)], min_range)
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    map_height = HEIGHT - 24
    width, height = WIDTH / cells.shape[1], map_height / cells.shape[0]
    parts = []
    for (row, column), value in np.ndenumerate(cells):
        fraction = (value - low) / (high - low) if high > low else 0.0
        text = format(value, number_format) if np.isfinite(value) else "–"
        box = {"x": column * width, "y": row * height, "width": width + 0.2, "height": height + 0.2}
        fill = _get_ramp_colour(fraction) if np.isfinite(value) else GRID_COLOUR
        parts.append(make_element("rect", make_element("title", text), fill=fill, **box))
        if cells.shape[1] <= MAX_LABELLED_COLUMNS:
            x, y = (column + 0.5) * width, (row + 0.5) * height + 3.5
            text_colour = "#fff" if fraction > 0.52 else TEXT_COLOUR
            parts.append(_make_text(x, y, text, fill=text_colour, font_size=10))
    if marker:
        x, y = (0.5 + marker[0]) * WIDTH, (0.5 + marker[1]) * map_height
        cross = f"M{x - 7:.1f} {y:.1f}h14m-7 -7v14"
        parts.append(make_element("path", d=cross, stroke="#ffb454", stroke_width=2))
    for step in range(20):
        box = {"x": 110 + 5 * step, "y": HEIGHT - 14, "width": 6, "height": 9}
        parts.append(make_element("rect", fill=_get_ramp_colour(step / 19), **box))
    parts.append(_make_text(104, HEIGHT - 6, format(low, number_format), "end"))
    parts.append(_make_text(216, HEIGHT - 6, format(high, number_format), "start"))
    return _make_svg(label, *parts)


def _get_ramp_colour(fraction: float) -> str:
    stops = np.linspace(0, 1, len(COLOUR_RAMP))
    channels = (round(float(np.interp(fraction, stops, channel))) for channel in COLOUR_RAMP.T)
    return "#" + "".join(f"{channel:02x}" for channel in channels)
