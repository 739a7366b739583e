"""A recording as one self-contained HTML page: states, plots, events and thumbnails."""

import itertools
import json
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pdaf_calibration.reporting.html import (
    Html,
    join_markup,
    make_element,
    render_alert,
    render_figure,
    render_figure_grid,
    render_page,
    render_table,
    render_tiles,
)
from pdaf_calibration.reporting.svg_plots import COLOURS, Series, render_xy_plot
from pdaf_service.recording.mcap_io import Entry, RecordingReader
from pdaf_service.recording.messages import FaultMessage, SetupMessage
from pdaf_service.recording.table import StepRow, read_rows

TITLE = "Focus timeline"
MAX_PLOT_BINS = 300
MAX_EVENT_COUNT = 300
MAX_THUMBNAIL_COUNT = 48
MIN_PLOTTED_CONFIDENCE = 0.3
STATE_COLOURS = {
    "idle": "#a9b2be",
    "scanning": "#e0a020",
    "focused": "#16774a",
    "failed": "#b92d2d",
}
STYLE = Html(
    ".states{display:flex;height:22px;margin:6px 0;border-radius:4px;overflow:hidden}"
    ".axis{display:flex;justify-content:space-between}"
    ".thumbnails{display:grid;gap:10px;grid-template-columns:repeat(auto-fill,minmax(160px,1fr))}"
    ".thumbnails figure{padding:6px;font-size:12px}"
    ".thumbnails div{position:relative}.thumbnails img{display:block;width:100%}"
    ".thumbnails i{position:absolute;border:2px solid;outline:1px solid #fff}"
)


def render_timeline(recording: Path) -> tuple[bytes, int]:
    """Return the page and the number of steps. Raises `InputError` for an unusable file."""
    reader, rows = RecordingReader(recording), list[StepRow]()
    events: deque[tuple[int, str, str, StepRow | None]] = deque(maxlen=MAX_EVENT_COUNT)
    thumbnails: deque[tuple[str, StepRow]] = deque(maxlen=MAX_THUMBNAIL_COUNT)
    controllers, start_ns, fault_count = dict[str, None](), 0, 0
    for entry in read_rows(reader):
        content = entry.content
        if isinstance(content, StepRow):
            start_ns = start_ns if rows else entry.time_ns
            if change := _describe_change(rows[-1] if rows else None, content):
                events.append((entry.time_ns, content.state, change, content))
            rows.append(content)
        elif isinstance(content, SetupMessage):
            controllers[f"{content.controller} on {content.profile.module}"] = None
        elif entry.topic in ("fault", "command"):
            fault_count += entry.topic == "fault"
            events.append((entry.time_ns, entry.topic, _describe_event(entry), None))
        elif entry.topic == "thumbnail" and rows:
            thumbnails.append((content.data, rows[-1]))
    notes, start_text = [], rows[0].time_utc[:19].replace("T", " ")
    if not reader.is_finished:
        notes.append(render_alert("Truncated", "The file ends without its index.", "warning"))
    if reader.format == 1:
        notes.append(render_alert("Format 1", "It records no reasons or windows.", "skipped"))
    page = render_page(
        TITLE,
        f"{recording.name} · {', '.join(controllers)} · from {start_text} UTC",
        None,
        (),
        make_element("style", STYLE),
        *notes,
        _render_summary(rows, fault_count),
        _render_states(rows),
        _render_plots(rows),
        _render_events(events, start_ns),
        _render_thumbnails(thumbnails),
    )
    return page, len(rows)


def _describe_change(previous: StepRow | None, row: StepRow) -> str | None:
    """Return why `row` is an event: its state, tracking state or phase status changed."""
    changes = []
    if previous is None or previous.state != row.state or row.command == "trigger":
        changes.append(row.reason or "no reason recorded")
    if previous and previous.tracking != row.tracking:
        changes.append(f"tracker: {row.tracking}")
    if previous and previous.phase_status != row.phase_status:
        changes.append(f"phase: {row.phase_status}")
    return "; ".join(changes) or None


def _describe_event(entry: Entry) -> str:
    if isinstance(entry.content, FaultMessage):
        return f"{entry.content.kind}: {entry.content.message}"
    commands = entry.content.items()
    return ", ".join(f"{name} {json.dumps(value) if value else ''}" for name, value in commands)


def _render_summary(rows: Sequence[StepRow], fault_count: int) -> Html:
    last = rows[-1]
    focused_fraction = sum(row.state == "focused" for row in rows) / len(rows)
    return render_tiles(
        {
            "Duration": (f"{last.time_s:.1f} s", f"{len(rows):,} frames"),
            "Focused": (f"{focused_fraction:.0%}", "of the frames, as reported"),
            "Last state": (last.state, last.reason),
            "Faults": (str(fault_count), "camera, lens or crash"),
        }
    )


def _render_states(rows: Sequence[StepRow]) -> Html:
    """Return a strip that has the state at each of 1,000 evenly spaced times."""
    times_s = np.array([row.time_s for row in rows])
    indices = np.searchsorted(times_s, np.linspace(0, times_s[-1], 1000), side="right") - 1
    spans = (
        make_element(
            "span", title=state, style=f"flex:{len(list(run))};background:{STATE_COLOURS[state]}"
        )
        for state, run in itertools.groupby(rows[int(index)].state for index in indices)
    )
    legend = (
        make_element("span", make_element("i", style=f"background:{colour}"), state)
        for state, colour in STATE_COLOURS.items()
    )
    ends = (make_element("small", f"{time_s:.1f} s") for time_s in (0, times_s[-1]))
    return join_markup(
        make_element("h2", "State"),
        make_element("div", *spans, class_="states", role="img", aria_label="State against time"),
        make_element("div", *ends, class_="axis"),
        make_element("div", *legend, class_="legend"),
    )


def _render_plots(rows: Sequence[StepRow]) -> Html:
    def make_series(
        field: str, colour_index: int = 0, label: str = "", source: Sequence[StepRow] = rows
    ) -> Series:
        points = [
            (row.time_s, value) for row in source if (value := getattr(row, field)) is not None
        ]
        x, y = _decimate_points(np.array(points, float).reshape(-1, 2)).T
        is_continuous = len(points) == len(rows) and field != "measured_focus_code"
        return Series(x, y, COLOURS[colour_index], "line" if is_continuous else "dots", label)

    confident_rows = [row for row in rows if (row.confidence or 0) >= MIN_PLOTTED_CONFIDENCE]
    lens_series = [
        make_series("measured_focus_code", 1, "focus by phase", confident_rows),
        make_series("target_code", 0, "commanded"),
    ]
    window_series = [make_series("window_x", 0, "left"), make_series("window_y", 2, "top")]
    plots = [
        ("Lens", "A gap between the two is defocus", "lens code", lens_series),
        ("Uncertainty", "Of the target", "lens codes", [make_series("uncertainty_codes")]),
        ("Confidence", "Of the phase measurement", "probability", [make_series("confidence")]),
        ("Contrast", "Where it was measured", "gradient energy", [make_series("contrast")]),
        ("Window", "The corner of the region measured", "fraction of image", window_series),
    ]
    end_s = rows[-1].time_s
    time_axis = Series([0, end_s], [0, 0], "none", "line")
    return render_figure_grid(
        render_figure(title, caption, render_xy_plot([*series, time_axis], "time (s)", y_label))
        for title, caption, y_label, series in plots
        if any(np.size(item.x) for item in series)
    )


def _decimate_points(points: np.ndarray) -> np.ndarray:
    """Return the lowest and highest (time, value) of each bin, so that a spike stays visible."""
    if len(points) <= 2 * MAX_PLOT_BINS:
        return points
    bins = np.array_split(points, MAX_PLOT_BINS)
    return np.concatenate(
        [part[sorted((part[:, 1].argmin(), part[:, 1].argmax()))] for part in bins]
    )


def _render_events(events: Sequence[tuple[int, str, str, StepRow | None]], start_ns: int) -> Html:
    table_rows = [
        (
            f"{(time_ns - start_ns) / 1e9:.2f}\N{NO-BREAK SPACE}s",
            kind,
            text,
            _describe_step(row) if row else "",
        )
        for time_ns, kind, text, row in events
    ]
    heading = f"The last {len(events)} events" if len(events) == MAX_EVENT_COUNT else "Events"
    table = render_table(("Time", "Event", "Reason", "Step"), table_rows)
    return join_markup(make_element("h2", heading), table)


def _describe_step(row: StepRow) -> str:
    parts = [f"frame {row.frame}", f"lens {row.target_code}"]
    if row.uncertainty_codes is not None:
        parts[-1] += f" ± {row.uncertainty_codes:.0f}"
    if row.confidence is not None:
        parts.append(f"confidence {row.confidence:.2f}")
    if row.window_x is not None:
        sides = row.window_x, row.window_y, row.window_width, row.window_height
        parts.append("window " + " ".join(f"{side:.2f}" for side in sides))
    return ", ".join(parts)


def _render_thumbnails(thumbnails: Sequence[tuple[str, StepRow]]) -> Html:
    figures = []
    for jpeg_base64, row in thumbnails:
        sides = row.window_x, row.window_y, row.window_width, row.window_height
        box = "".join(
            f"{name}:{side or 0:.1%};"
            for name, side in zip(("left", "top", "width", "height"), sides, strict=True)
        )
        source = f"data:image/jpeg;base64,{jpeg_base64}"
        image = make_element("img", src=source, alt=f"Frame {row.frame}")
        outline = make_element("i", style=f"{box}color:{STATE_COLOURS[row.state]}")
        caption = make_element("figcaption", f"{row.time_s:.2f} s · {row.state}")
        figures.append(make_element("figure", caption, make_element("div", image, outline)))
    if not figures:
        return Html()
    is_limited = len(figures) == MAX_THUMBNAIL_COUNT
    heading = make_element(
        "h2", f"The last {len(figures)} thumbnails" if is_limited else "Thumbnails"
    )
    return join_markup(heading, make_element("div", *figures, class_="thumbnails"))
