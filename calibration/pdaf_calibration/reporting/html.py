"""Self-contained HTML reports: no scripts, no external resources, and all text escaped."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from pdaf_calibration.reporting.checks import Check, CheckStatus

STYLE_SHEET = Path(__file__).with_name("report.css")


class Html(str):
    """Markup. Any other string is text, and is escaped when it is inserted."""


class Outcome(NamedTuple):
    """The badge in a page's header. `status` selects its colour."""

    label: str
    status: CheckStatus


PASSED, FAILED = Outcome("Passed", "passed"), Outcome("Failed", "failed")


def join_markup(*parts: str) -> Html:
    """Concatenate `parts`, escaping those that are not `Html`."""
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def make_element(name: str, *content: str, **attributes: object) -> Html:
    """Return an element. In attribute names, `_` becomes `-`, and a trailing `_` is dropped."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(_format_attribute(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{pairs}>{join_markup(*content)}</{name}>")


def _format_attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def render_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], is_numeric: bool = False
) -> Html:
    """Return a table. A numeric one is right-aligned, and labels its cells on a narrow screen."""
    header = make_element("tr", *(make_element("th", heading) for heading in headings))
    body = (
        make_element(
            "tr",
            *(
                make_element("td", cell, data_label=heading)
                for heading, cell in zip(headings, row, strict=True)
            ),
        )
        for row in rows
    )
    sections = make_element("thead", header), make_element("tbody", *body)
    return make_element("table", *sections, class_="numeric" if is_numeric else "text")


def render_tiles(metrics: Mapping[str, tuple[str, str]]) -> Html:
    """Return a row of headline metrics, given as `label: (value, caption)`."""
    tiles = (
        make_element(
            "div",
            make_element("dt", label),
            make_element("dd", value, make_element("small", caption)),
        )
        for label, (value, caption) in metrics.items()
    )
    return make_element("dl", *tiles, class_="tiles") if metrics else Html()


def render_figure(title: str, caption: str, plot: Html) -> Html:
    """Return `plot` in a frame, under its title and caption."""
    heading = make_element("figcaption", title, make_element("small", caption))
    return make_element("figure", heading, plot)


def render_figure_grid(figures: Iterable[Html]) -> Html:
    """Return `figures` in as many columns as fit."""
    return make_element("div", *figures, class_="figures")


def render_status(label: str, status: CheckStatus) -> Html:
    """Return `label` in the colour of `status`, for a table cell."""
    return make_element("b", label, class_=status)


def render_alert(heading: str, text: str, status: CheckStatus, hint: str = "") -> Html:
    """Return a highlighted paragraph, with `hint` on a line of its own."""
    content = make_element("b", heading), f" · {text}", make_element("span", hint)
    return make_element("p", *content, class_=f"alert {status}")


def render_checks_table(checks: Sequence[Check]) -> Html:
    """Return a heading and a table of `checks`."""
    rows = (
        (check.name, render_status(check.status, check.status), check.summary) for check in checks
    )
    table = render_table(("Check", "Result", "Measurement"), rows)
    return join_markup(make_element("h2", "Checks"), table)


def format_identity(
    module_name: str, serial_number: str | None, station: str | None, date: str | None
) -> str:
    """Return the known parts of a module's identity, for a subtitle. `date` is in ISO 8601."""
    parts = (
        module_name,
        serial_number and f"serial number {serial_number}",
        station and f"station {station}",
        date and date.replace("T", " "),
    )
    return " · ".join(filter(None, parts))


def render_page(
    title: str, subtitle: str, outcome: Outcome | None, checks: Sequence[Check], *body: Html
) -> bytes:
    """Return a complete UTF-8 page. Each of `checks` that has a hint is an alert at the top."""
    header = [make_element("div", make_element("h1", title), make_element("p", subtitle))]
    if outcome:
        header.append(make_element("div", outcome.label, class_=f"outcome {outcome.status}"))
    alerts = (
        render_alert(
            f"{check.status.capitalize()}: {check.name}", check.summary, check.status, hint
        )
        for check in checks
        if (hint := check.hint)
    )
    footer = f"pdaf {version('pdaf')} · {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    metadata = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<link rel="icon" href="data:,">'
    )
    style = make_element("style", Html(STYLE_SHEET.read_text(encoding="utf-8")))
    document = make_element(
        "html",
        make_element("head", metadata, make_element("title", title), style),
        make_element(
            "body", make_element("header", *header), *alerts, *body, make_element("footer", footer)
        ),
        lang="en",
    )
    return f"<!doctype html>\n{document}\n".encode(errors="replace")
