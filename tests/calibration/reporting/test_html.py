"""The reports in a real browser, at a phone's width and at a desktop's."""

import pytest
from support.batch_logs import append_run
from support.cli_runner import invoke_command
from support.monitor_process import launch_chromium
from support.small_rig import write_module

LIST_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll("td, dd, p, h1, svg, .outcome")]
    .filter(element => {
        const box = element.getBoundingClientRect();
        const overflows = element.tagName != "svg" && element.scrollWidth > element.clientWidth + 1;
        return box.width == 0 || box.left < 0 || box.right > innerWidth || overflows;
    })
    .map(element => element.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def report_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reports")
    paths = [directory / name for name in ("calibration.html", "batch.html", "field/report.html")]
    common = "--sim", "--module", write_module(directory), "--serial", "<i>" + "X" * 60
    invoke_command(
        "calibrate", *common, "--step", "dcc", "--out", directory / "p", "--report", paths[0]
    )
    for index in range(12):
        append_run(directory / "log", f"{index:064}", -220.0 + index**3 / 30)
    invoke_command("batch", directory / "log", "--report", paths[1])
    options = "--controller", "linear", "--trials", 2, "--max-p95-ms", 1
    invoke_command("fieldtest", *common, *options, "--out", paths[2].parent)
    return paths


def test_every_cell_is_visible_without_horizontal_scrolling(report_paths):
    with launch_chromium() as browser:
        page = browser.new_page()
        for path in report_paths:
            page.goto(path.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            assert page.locator("td").count() > 10 and page.locator("p i").count() == 0
            for width in (390, 800, 1280):
                page.set_viewport_size({"width": width, "height": 844})
                assert page.evaluate(LIST_CLIPPED_ELEMENTS) == [], (path.name, width)
                assert page.evaluate("document.documentElement.scrollWidth") <= width
