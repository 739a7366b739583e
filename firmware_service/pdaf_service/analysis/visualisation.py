"""The images that `pdaf demo` and `pdaf phase` save."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

BACKGROUND_COLOUR, TEXT_COLOUR, LENS_COLOUR, TRUTH_COLOUR = (
    "#ffffff",
    "#20242a",
    "#1769d2",
    "#1a9150",
)
MARGIN = 14
PANEL_WIDTH = 480
MAP_WIDTH = 960
MAX_MARKER_COUNT = 60


def _convert_for_display(
    pixels: np.ndarray, width: int, height: int, white: float | None = None
) -> Image.Image:
    """Return linear `pixels`, with black at 0, gamma-encoded and resized."""
    white_level = white or float(np.percentile(pixels[::4, ::4], 99))
    levels: np.ndarray = np.clip(pixels / max(white_level, 1e-9), 0, 1)
    image = Image.fromarray((255 * levels ** (1 / 2.2)).astype(np.uint8))
    return image.resize((width, height), Image.Resampling.BICUBIC).convert("RGB")


def render_focus_comparison(
    before: np.ndarray,
    after: np.ndarray,
    codes: Sequence[int],
    focus_codes: Sequence[float],
    code_range: tuple[int, int],
) -> Image.Image:
    """Return the window before and after focusing, above a plot of the lens codes.

    `focus_codes` has the true focus for each element of `codes`.
    """
    height = PANEL_WIDTH * before.shape[0] // before.shape[1]
    canvas = Image.new("RGB", (2 * PANEL_WIDTH + 3 * MARGIN, height + 250), BACKGROUND_COLOUR)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(15)
    white = float(np.percentile(after, 99.5))
    for panel_x, pixels, title in (
        (MARGIN, before, "Before"),
        (PANEL_WIDTH + 2 * MARGIN, after, "After"),
    ):
        draw.text((panel_x, 8), title, TEXT_COLOUR, font)
        canvas.paste(_convert_for_display(pixels, PANEL_WIDTH, height, white), (panel_x, 30))

    left, right, top, bottom = 60, canvas.width - 2 * MARGIN, height + 66, canvas.height - 42
    xs = np.linspace(left, right, max(len(codes), 2)).tolist()

    def convert_code_to_y(code: float) -> float:
        return float(np.interp(code, code_range, (bottom, top)))

    draw.text((MARGIN, top - 26), "Lens code after each frame", TEXT_COLOUR, font)
    draw.line([(left, top), (left, bottom), (right, bottom)], TEXT_COLOUR)
    for code in code_range:
        draw.text((left - 8, convert_code_to_y(code)), str(code), TEXT_COLOUR, font, "rm")
    draw.line(list(zip(xs, map(convert_code_to_y, focus_codes), strict=False)), TRUTH_COLOUR, 2)
    draw.text(
        (right, convert_code_to_y(focus_codes[-1]) - 8),
        f"true focus {focus_codes[-1]:.0f}",
        TRUTH_COLOUR,
        font,
        "rb",
    )
    points = list(zip(xs, map(convert_code_to_y, codes), strict=False))
    draw.line(points, LENS_COLOUR, 2)
    for frame, (x, y) in enumerate(points):
        if len(points) <= MAX_MARKER_COUNT:
            draw.ellipse((x - 4, y - 4, x + 4, y + 4), LENS_COLOUR)
        if frame % (len(points) // 20 + 1) == 0:
            draw.text((x, bottom + 6), str(frame) if frame else "start", TEXT_COLOUR, font, "mt")
    return canvas


def render_phase_map(
    pixels: np.ndarray, aspect: float, shift: np.ndarray, confidence: np.ndarray
) -> Image.Image:
    """Return `pixels` overlaid with `shift`: positive is red, and `confidence` is the opacity."""
    size = MAP_WIDTH, min(max(round(MAP_WIDTH / aspect), 64), 4 * MAP_WIDTH)
    confident_shifts = np.abs(shift[confidence >= 0.5])
    max_shift = max(float(confident_shifts.max()) if confident_shifts.size else 0.0, 0.1)
    stops = np.array([(30, 90, 230), (235, 235, 235), (230, 50, 30)]).T
    channels = [np.interp(shift, (-max_shift, 0, max_shift), stop) for stop in stops]
    cells = Image.fromarray(np.dstack([*channels, 150 * confidence]).astype(np.uint8))
    overlay = cells.resize(size, Image.Resampling.NEAREST)
    canvas = Image.new("RGB", (size[0], size[1] + 30), BACKGROUND_COLOUR)
    canvas.paste(_convert_for_display(pixels, *size))
    canvas.paste(overlay, mask=overlay)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)
    rows, columns = shift.shape
    if size[0] / columns >= 44 and size[1] / rows >= 16:
        for row, column in np.argwhere(confidence >= 0.5):
            centre = (column + 0.5) * size[0] / columns, (row + 0.5) * size[1] / rows
            draw.text(
                centre,
                f"{shift[row, column]:+.2f}",
                TEXT_COLOUR,
                font,
                "mm",
                stroke_width=2,
                stroke_fill=BACKGROUND_COLOUR,
            )
    legend = (
        f"Shift in columns, from blue {-max_shift:.2f} to red {max_shift:+.2f}. "
        "Faint cells have low confidence."
    )
    draw.text((8, size[1] + 8), legend, TEXT_COLOUR, font)
    return canvas
