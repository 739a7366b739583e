"""Figures: boxes with distances, defocus responses, depth maps and animations."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from pdaf_hw.storage.atomic_write import write_atomically
from pdaf_offline.lightfield.depth.stereo import DepthMap
from pdaf_offline.lightfield.light_field import Floats, Geometry, LightField
from pdaf_offline.lightfield.objects.localisation import MIN_CONFIDENCE, LocatedObject
from pdaf_offline.lightfield.storage.writer import convert_to_uint8

DISPARITY_AXIS = "disparity (px per view; larger is nearer)"
ANIMATION_SIDE = 800
FRAME_MS = 90


def _make_figure(height_to_width: float) -> Figure:
    return Figure((6.4, float(np.clip(6 * height_to_width, 3, 9))), layout="compressed")


def _save_figure(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), bbox_inches="tight")
    write_atomically(path, content.getvalue())


def _format_caption(located: LocatedObject) -> str:
    if located.distance_m is not None:
        return f"{located.label}: {located.distance_m:.2f} m"
    return (
        located.label
        if located.disparity is None
        else f"{located.label}: {located.disparity:+.2f} px"
    )


def draw_objects(field: LightField, objects: Sequence[LocatedObject], path: Path) -> None:
    """Save the all-in-focus image with each object's box, dashed if found on the stack."""
    figure = _make_figure(field.bounds.height / field.bounds.width)
    axes = figure.subplots()
    axes.imshow(field.view().squeeze(), cmap="gray", vmin=0, vmax=1)
    axes.set_axis_off()
    for index, located in enumerate(objects):
        x, y, width, height = located.box
        style = "--" if located.found_on == "stack" else "-"
        axes.add_patch(Rectangle((x, y), width, height, fill=False, ec=f"C{index}", lw=2, ls=style))
        label_style = {"facecolor": f"C{index}", "edgecolor": "none", "pad": 2}
        axes.text(
            x + 2,
            y - 3,
            _format_caption(located),
            c="w",
            va="bottom",
            bbox=label_style,
            parse_math=False,
        )
    _save_figure(figure, path)


def draw_responses(objects: Sequence[LocatedObject], path: Path) -> None:
    """Save a plot of each object's defocus response against disparity."""
    figure = _make_figure(0.6)
    axes = figure.subplots()
    for index, located in enumerate(objects):
        response, colour = located.defocus, f"C{index}"
        scores = response.scores / max(float(response.scores.max()), 1e-6)
        axes.plot(response.layers, scores, c=colour, marker=".", label=_format_caption(located))
        axes.plot(response.layers, response.ssml, c=colour, ls=":")
        if response.disparity is not None:
            axes.axvline(response.disparity, c=colour, lw=0.8)
    axes.set(xlabel=DISPARITY_AXIS, ylabel="cell response (dotted: plain SSML)")
    if objects:
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
    _save_figure(figure, path)


def draw_depth(depth: DepthMap, geometry: Geometry | None, path: Path) -> None:
    """Save a colour map of `depth`, labelled in metres if `geometry` is given."""
    _draw_map(depth.disparity, geometry, path)


def draw_object_depths(field: LightField, objects: Sequence[LocatedObject], path: Path) -> None:
    """Save a colour map of the confident stereo disparities inside each box."""
    disparity = np.full((field.bounds.height, field.bounds.width), np.nan, np.float32)
    for depth in (located.stereo for located in objects if located.stereo):
        np.copyto(
            disparity[depth.box.slices], depth.disparity, where=depth.confidence > MIN_CONFIDENCE
        )
    _draw_map(disparity, field.geometry, path)


def _draw_map(disparity: Floats, geometry: Geometry | None, path: Path) -> None:
    figure = _make_figure(disparity.shape[0] / disparity.shape[1])
    axes = figure.subplots()
    known = disparity[np.isfinite(disparity)]
    low, high = np.percentile(known, (0.5, 99.5)) if known.size else (0, 1)
    bar = figure.colorbar(axes.imshow(disparity, cmap="turbo", vmin=low, vmax=high))
    bar.set_label(DISPARITY_AXIS)
    if geometry:
        ticks = np.linspace(low, high, 6)
        bar.set_ticks(ticks.tolist(), labels=[f"{geometry.metres(tick):.3g}" for tick in ticks])
        bar.set_label("distance (m)")
    axes.set_axis_off()
    _save_figure(figure, path)


def make_animation_frame(layer: Floats) -> Image.Image:
    """Return a focal slice as an 8-bit image of at most `ANIMATION_SIDE` pixels a side."""
    frame = Image.fromarray(convert_to_uint8(layer).squeeze())
    frame.thumbnail((ANIMATION_SIDE, ANIMATION_SIDE))
    return frame


def write_animation(frames: Iterable[Image.Image], path: Path) -> None:
    """Save a looping GIF that plays `frames` forwards, then backwards."""
    first, *rest = frames
    content = io.BytesIO()
    loop = rest + rest[-2::-1]
    first.save(content, "GIF", save_all=True, append_images=loop, duration=FRAME_MS, loop=0)
    write_atomically(path, content.getvalue())
