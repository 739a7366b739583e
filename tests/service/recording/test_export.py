import csv
import json

import pytest
from support.monitor_process import launch_chromium

from pdaf_service.recording.mcap_io import RecordingReader, encode_recording
from pdaf_service.recording.table import export_csv
from pdaf_service.recording.timeline import render_timeline


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_command_exports_both_files_and_replaces_nothing_else(recording, tmp_path, run_cli):
    table, page = tmp_path / "run.csv", tmp_path / "run.html"
    process = run_cli("pdaf", "replay", recording, "--csv", table, "--html", page, "--json")
    assert json.loads(process.stdout) == {"frames": 120, "files": [str(table), str(page)]}
    last = read_csv(table)[-1]
    assert (last["frame"], last["state"], last["window_width"]) == ("120", "focused", "0.5")
    assert float(last["measured_focus_code"]) == pytest.approx(850, abs=2)
    assert float(last["lens_dioptres"]) == pytest.approx((850 - 445) / 32, abs=0.3)
    process = run_cli("pdaf", "replay", recording, "--csv", page)
    assert (process.returncode, "would be lost" in process.stderr) == (2, True)


def test_a_reason_is_never_a_spreadsheet_formula(recording, tmp_path):
    entries = list(RecordingReader(recording))
    next(entry for entry in entries if entry.topic == "step").content["decision"]["reason"] = "=1+1"
    (tmp_path / "edited.mcap").write_bytes(encode_recording(entries))
    export_csv(tmp_path / "edited.mcap", tmp_path / "run.csv")
    assert read_csv(tmp_path / "run.csv")[0]["reason"] == "'=1+1"


def test_the_timeline_fits_a_phone_and_a_desktop_and_shows_text_as_text(recording):
    html, _ = render_timeline(recording)
    with launch_chromium() as browser:
        page = browser.new_page()
        page.set_content(html.decode())
        for width in (320, 390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert all(
                cell.is_visible() for cell in page.locator("tbody tr").last.locator("td").all()
            )
        assert page.locator("td", has_text="<img src=x onerror=alert(1)>").count() == 1
        assert page.locator("tr", has_text="focused").count() == 3
        assert page.locator(".states span").count() >= 5
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert set(widths) == {192}
