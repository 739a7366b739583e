"""The monitor's page in headless Chromium, in front of a real daemon."""

import re
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image
from support.daemon_process import IN_FOCUS, DaemonProcess, wait_until
from support.media_rig import SimulatedDaemon
from support.monitor_process import BROWSER_TIMEOUT_MS, MonitorProcess, launch_chromium
from support.synthetic_camera import Condition

from pdaf_service.client import Client
from pdaf_service.monitor.server import MonitorServer
from pdaf_service.protocol.messages import MediaCounters, Subject, Tracking

expect = pytest.importorskip("playwright.sync_api").expect

# rebound.test stands for a site whose DNS points at loopback. No other name resolves.
RESOLVER_FLAG = (
    "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
)
MEASURE_COLOUR_FRACTION = """([id, colour, left, right]) => {
    const canvas = document.getElementById(id);
    const [x, width] = [left * canvas.width, (right - left) * canvas.width];
    const { data } = canvas.getContext("2d").getImageData(x, 0, width, canvas.height);
    let count = 0;
    for (let i = 0; i < data.length; i += 4)
        count += data[i + 3] > 200 && colour.every((c, k) => Math.abs(data[i + k] - c) < 60);
    return 4 * count / data.length;
}"""
MEASURE_SATURATION = """(id) => {
    const canvas = document.getElementById(id);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let sum = 0;
    for (let i = 0; i < data.length; i += 4) sum += Math.abs(data[i] - data[i + 1]);
    return 4 * sum / data.length;
}"""
BLUE, ORANGE, GREEN = (50, 130, 255), (255, 130, 50), (70, 214, 140)
VIOLET, MAGENTA = (207, 139, 255), (255, 32, 200)
MIN_COLOUR_FRACTION = 1e-4
RESET_REQUESTS = (
    *(
        "MODE continuous",
        "PAUSE resume",
        "MODE manual",
        "SENSITIVITY normal",
        "TRACK off",
        "PRIORITY default",
    ),
    *("SPEED normal", "WINDOW default", "LIMITS default", "MOVE code 500"),
)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium(RESOLVER_FLAG) as browser:
        yield browser


@contextmanager
def open_page(browser, url, **options):
    with browser.new_context(**options) as context:
        context.set_default_timeout(BROWSER_TIMEOUT_MS)
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
        assert not errors
        assert all(request.startswith((url.partition("#")[0], "blob:")) for request in requests)


@pytest.fixture(scope="module")
def daemon(browser):
    with DaemonProcess(fps=15) as daemon:
        yield daemon.start()


@pytest.fixture(scope="module")
def monitor(daemon):
    with MonitorProcess(daemon.socket) as monitor:
        yield monitor


@pytest.fixture
def page(browser, daemon, monitor):
    for request in RESET_REQUESTS:
        daemon.client.request(request)
    with open_page(browser, monitor.url, has_touch=True) as page:
        expect(page.locator("#link")).to_have_text("Live")
        yield page


def wait_on_page(page, predicate):
    return wait_until(lambda: predicate() or page.wait_for_timeout(150), BROWSER_TIMEOUT_MS / 1000)


def measure_colour_fraction(page, canvas_id, colour, left=0, right=1):
    return page.evaluate(MEASURE_COLOUR_FRACTION, [canvas_id, colour, left, right])


def has_colour(page, canvas_id, colour):
    return measure_colour_fraction(page, canvas_id, colour) > MIN_COLOUR_FRACTION


def wait_for_colour(page, canvas_id, colour):
    wait_on_page(page, lambda: has_colour(page, canvas_id, colour))


def locate_point(page, x, y):
    """Return the page coordinates of a point given in fractions of the image."""
    page.locator("#stage").scroll_into_view_if_needed()
    box = page.locator("#stage").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def wait_for_window(daemon, *sides):
    wait_until(lambda: daemon.client.status().window == pytest.approx(sides, abs=0.005))


def wait_for_settings(daemon, **expected):
    wait_until(lambda: expected.items() <= vars(daemon.client.get_settings()).items())


def enter_number(page, name, text, key="Enter"):
    page.get_by_role("spinbutton", name=name).fill(text)
    page.keyboard.press(key)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_the_map_and_plots_follow_the_lens(daemon, page):
    expect(page.locator("#identity")).to_contain_text("imx708 · linear controller")
    expect(page.locator("#stage-note")).to_have_text("This camera gives no image")
    expect(page.locator("#distance")).to_have_text("58.2 cm")
    expect(page.locator(".window")).to_have_css("border-color", "rgb(255, 255, 255)")
    wait_for_colour(page, "map", BLUE)
    assert not has_colour(page, "map", ORANGE)
    page.mouse.move(*locate_point(page, 0.5, 0.5))
    expect(page.locator("#cell")).to_have_text(re.compile(r"Shift −3\d\d · confidence 1.00"))
    expect(page.locator("#confidence")).to_have_text("1.00")

    daemon.client.move_to_code(900)
    expect(page.locator("#lens")).to_have_text("900")
    wait_for_colour(page, "map", ORANGE)
    wait_for_colour(page, "plots", ORANGE)
    page.get_by_label("Off").check()
    assert not has_colour(page, "map", ORANGE)

    click_button(page, "Freeze")
    frozen = page.evaluate("plots.toDataURL()")
    click_button(page, "Focus now")
    expect(page.locator("#state")).to_have_text("focused")
    assert page.evaluate("plots.toDataURL()") == frozen
    click_button(page, "Unfreeze")
    wait_for_colour(page, "plots", GREEN)


def test_the_mouse_sets_the_window(daemon, page):
    page.mouse.click(*locate_point(page, 0.3, 0.6))
    wait_for_window(daemon, 0.2, 0.5, 0.2, 0.2)
    daemon.wait_for_focus(IN_FOCUS)
    page.mouse.click(*locate_point(page, 0.98, 0.02))
    wait_for_window(daemon, 0.8, 0, 0.2, 0.2)

    page.mouse.move(*locate_point(page, 0.7, 0.9))
    page.mouse.down()
    page.mouse.move(*locate_point(page, 0.1, 0.5))
    page.mouse.up()
    page.keyboard.press("ArrowUp")  # before any update has reported the dragged window
    wait_for_window(daemon, 0.1, 0.45, 0.6, 0.4)
    expect(page.locator(".window")).to_have_attribute("style", re.compile(r"width: (59|60)"))
    click_button(page, "Reset windows")
    wait_for_window(daemon, 1 / 4, 1 / 3, 1 / 2, 1 / 3)


def test_a_finger_taps_and_drags_out_a_tall_window(daemon, page):
    page.set_viewport_size({"width": 320, "height": 568})
    page.touchscreen.tap(*locate_point(page, 0.75, 0.25))
    wait_for_window(daemon, 0.65, 0.15, 0.2, 0.2)
    session = page.context.new_cdp_session(page)
    points = [locate_point(page, 0.4 + 0.025 * step, 0.9 - 0.2 * step) for step in range(5)]
    for index, (x, y) in enumerate(points):
        event_type = "touchMove" if index else "touchStart"
        session.send(
            "Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y}]}
        )
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_for_window(daemon, 0.4, 0.1, 0.1, 0.8)


def test_several_windows_are_added_weighted_moved_and_removed(daemon, page):
    def list_weights():
        return [entry.weight for entry in daemon.client.get_windows()]

    click_button(page, "Add window")
    enter_number(page, "Weight", "7")
    page.mouse.click(*locate_point(page, 0.8, 0.8))
    wait_until(lambda: daemon.client.get_windows()[-1].window[0] == pytest.approx(0.7, abs=0.005))
    assert list_weights() == [1, 7]
    expect(page.locator(".window.selected")).to_have_attribute("data-label", "2 ×7")
    enter_number(page, "Weight", "100")
    expect(page.locator("#toast")).to_contain_text("Not done")
    expect(page.locator("#weight")).to_have_value("7")
    page.get_by_label("Selected window").select_option(index=0)
    click_button(page, "Remove window")
    wait_until(lambda: list_weights() == [7])
    for _ in range(9):
        page.get_by_role("button", name="Add window").press("Enter")
    wait_until(lambda: len(list_weights()) == 10)
    expect(page.locator(".window")).to_have_count(10)
    expect(page.get_by_role("button", name="Add window")).to_be_disabled()


def test_the_controls_command_the_daemon_and_follow_other_hosts(daemon, page):
    page.get_by_label("Continuous", exact=True).click()
    daemon.wait_for_status(mode="continuous", state="focused")
    page.get_by_label("Fast").click()
    page.get_by_label("Macro").click()
    enter_number(page, "Transition", "0.7")
    enter_number(page, "Hold", "0.6")
    page.get_by_label("Priority").select_option("nearest")
    page.get_by_label("Track subject").click()
    wait_for_settings(
        daemon,
        speed="fast",
        range="macro",
        transition_s=0.7,
        hold_s=0.6,
        priority="nearest",
        track=True,
    )
    page.get_by_label("Low sensitivity").click()
    daemon.wait_for_status(sensitivity="low")
    enter_number(page, "Lens code", "612")
    daemon.wait_for_status(mode="manual", lens=612)

    enter_number(page, "Near limit", "10")
    expect(page.get_by_role("slider")).to_have_attribute("max", "10")
    page.get_by_role("slider").press("End")
    daemon.wait_for_status(dioptres=10)

    daemon.client.set_sensitivity("normal")  # low sensitivity lengthens the hold time
    for request in ("MODE auto", "RANGE full", "TRANSITION 0", "HOLD 0.3", "PRIORITY largest"):
        daemon.client.request(request)
    expect(page.get_by_label("Auto")).to_be_checked()
    expect(page.get_by_label("Full")).to_be_checked()
    expect(page.get_by_label("Priority")).to_have_value("largest")
    expect(page.locator("#hold")).to_have_value("0.3")
    click_button(page, "Save recording")
    expect(page.locator("#toast")).to_contain_text("Saved")
    assert (daemon.recordings / page.inner_text("#toast").split()[1]).is_file()


def test_refused_input_changes_nothing(daemon, page):
    daemon.client.set_mode("continuous")
    expect(page.get_by_label("Continuous", exact=True)).to_be_checked()
    enter_number(page, "Lens code", "9999")
    expect(page.locator("#toast")).to_contain_text("Not done")
    expect(page.locator("#code")).not_to_have_value("9999")
    assert daemon.client.status().mode == "continuous"

    daemon.client.request("MODE manual")
    daemon.client.set_limits((0, 2))
    expect(page.locator("#near")).to_have_value("2")
    enter_number(page, "Far limit", "5", "Tab")
    expect(page.locator("#limits-note")).to_be_visible()
    assert daemon.client.status().limits == (0, 2)
    enter_number(page, "Near limit", "10")
    daemon.wait_for_status(limits=(5, 10))
    enter_number(page, "Near limit", "1")
    page.keyboard.press("Escape")
    expect(page.locator("#near")).to_have_value("10")


def test_cancel_visibly_pauses_continuous_mode(daemon, page):
    daemon.client.set_mode("continuous")
    expect(page.locator("#state")).to_have_text("focused")
    expect(page.get_by_label("Continuous", exact=True)).to_be_checked()
    click_button(page, "Cancel")
    expect(page.locator("#mode-note")).to_have_text("Continuous focus is paused.")
    expect(page.get_by_label("Paused")).to_be_checked()
    daemon.set_camera(in_focus=600)
    try:
        page.get_by_label("Paused").click()
        daemon.wait_for_focus(600)
        expect(page.locator("#mode-note")).to_be_hidden()
    finally:
        daemon.set_camera(in_focus=IN_FOCUS)


def test_each_fault_and_standby_is_named_until_it_clears(daemon, page):
    interruptions = [
        ("Camera fault", partial(daemon.set_camera, Condition.MISSING), None),
        ("Frame fault", partial(daemon.set_camera, Condition.FROZEN), None),
        ("Lens fault", daemon.unplug_lens, daemon.plug_lens),
        (
            "Standby",
            partial(daemon.client.set_standby, True),
            partial(click_button, page, "Leave standby"),
        ),
    ]
    for expected_text, inject, clear in interruptions:
        inject()
        try:
            expect(page.get_by_role("alert")).to_contain_text(expected_text)
            expect(page.locator("#stage-note")).to_contain_text("No image")
            wait_for_colour(page, "plots", VIOLET)
        finally:
            (clear or partial(daemon.set_camera, Condition.GOOD))()
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#stage")).not_to_have_class("stale")


def test_a_hidden_or_closed_page_sends_no_requests(daemon, page):
    def is_daemon_idle():
        request_count = daemon.client.counters().requests
        time.sleep(1)
        # One entry is the listener, and one is this test's client.
        socket_count = Path("/proc/net/unix").read_text().count(str(daemon.socket))
        return socket_count == 2 and daemon.client.counters().requests == request_count + 1

    set_hidden = (
        "value => Object.defineProperty(document, 'hidden', {value, configurable: true}) && 0"
    )
    assert not is_daemon_idle()
    page.evaluate(set_hidden, True)
    wait_until(is_daemon_idle)
    page.evaluate(set_hidden, False)
    expect(page.locator("#link")).to_have_text("Live")
    expect(page.locator("#restart")).to_be_hidden()
    page.close()
    wait_until(is_daemon_idle)


def test_subjects_a_lost_track_and_failed_video_are_shown(browser, daemon, monkeypatch):
    subject = Subject(1, 0, "<b>face", 0.9, (0.5, 0.25, 0.25, 0.5), 1.25, True)
    tracking = Tracking("lost", 1, (0.1, 0.2, 0.3, 0.4), 1)
    monkeypatch.setattr(Client, "get_subjects", lambda client: [subject])
    monkeypatch.setattr(Client, "get_tracking", lambda client: tracking)
    monkeypatch.setattr(Client, "get_media_counters", lambda client: MediaCounters("failed"))
    with MonitorServer(daemon.socket, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with open_page(browser, server.url) as page:
            expect(page.locator(".subject")).to_have_attribute("data-label", "<b>face · 1.3 m")
            expect(page.locator(".subject")).to_have_attribute("style", re.compile("left: 50%"))
            expect(page.locator(".tracked")).to_have_attribute("style", re.compile("left: 10%"))
            expect(page.locator("#tracking-note")).to_have_text("Subject lost.")
            expect(page.get_by_role("alert")).to_contain_text("Video output has failed")
        server.shutdown()


@contextmanager
def open_simulator_page(browser, directory, *arguments):
    (directory / "pdaf.toml").write_text("[camera]\nfps = 10\n[capture]\nswitch_mode = false\n")
    with (
        SimulatedDaemon(directory, "--config", "pdaf.toml", *arguments) as daemon,
        MonitorProcess(daemon.socket) as monitor,
        open_page(browser, monitor.url) as page,
    ):
        expect(page.locator("#image")).to_be_visible()
        yield daemon, page


def test_the_keyboard_alone_focuses_the_far_side_and_captures_it(browser, tmp_path):
    def wait_for_peaking(sharp_columns, blurred_columns):
        measure = partial(measure_colour_fraction, page, "peaking", MAGENTA)
        wait_on_page(page, lambda: measure(*sharp_columns) > 0.01 + 5 * measure(*blurred_columns))

    far_columns, middle_columns = (0, 0.15), (0.4, 0.6)
    with open_simulator_page(browser, tmp_path, "--focus-mode", "auto") as (daemon, page):
        assert page.evaluate(MEASURE_SATURATION, "image") > 5
        page.get_by_label("Peaking").press("Space")
        page.get_by_role("button", name="Focus now").press("Enter")
        wait_for_peaking(middle_columns, far_columns)
        middle_dioptres = daemon.client.wait().dioptres

        page.locator("#stage").focus()
        for key in ["Shift+ArrowLeft"] * 7 + ["Shift+ArrowUp"] + ["ArrowLeft"] * 9 + ["Enter"]:
            page.keyboard.press(key)
        wait_for_window(daemon, 0, 0.308, 0.15, 0.383)
        wait_for_peaking(far_columns, middle_columns)
        assert daemon.client.wait().dioptres < middle_dioptres - 1

        page.get_by_label("Magnifier").press("Space")
        expect(page.locator("#magnifier")).to_be_visible()
        expect(page.locator("#crop")).to_have_js_property("width", 256)
        expect(page.locator("#crop")).to_have_css("object-fit", "none")
        assert page.evaluate(MEASURE_SATURATION, "crop") > 2
        page.get_by_label("Magnifier").press("Space")
        expect(page.locator("#magnifier")).to_be_hidden()

        with page.expect_download() as download:
            page.get_by_role("button", name="Capture").press("Enter")
        assert download.value.suggested_filename == "still-000001.jpg"
        with Image.open(download.value.path()) as still:
            assert still.size == (2304, 1296)


def test_the_image_and_readouts_follow_a_moving_subject(browser, tmp_path):
    with open_simulator_page(browser, tmp_path, "--scenario", "walk-in") as (_, page):
        images, distances = set(), set()

        def has_changed_repeatedly():
            images.add(page.evaluate("image.toDataURL('image/jpeg', 0.1)"))
            distances.add(page.inner_text("#distance"))
            return min(len(images), len(distances)) >= 4

        wait_on_page(page, has_changed_repeatedly)


def check_layout(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.evaluate("scrollTo(0, 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    box = page.locator("#stage").bounding_box()
    assert box["width"] > 200 and box["y"] + box["height"] <= height
    # The longest value of each readout must fit its own column.
    assert page.evaluate(
        """(values) => [...document.querySelectorAll("dd")].every((readout, index) => {
            readout.textContent = values[index];
            return readout.scrollWidth <= readout.clientWidth;
        })""",
        ["scanning", "100.0 cm", "1023", "−9.99", "1.00"],
    )


def test_the_page_reports_outages_and_restarts_and_fits_each_screen(browser):
    with (
        DaemonProcess("chan2019", fps=5) as daemon,
        MonitorProcess(daemon.socket) as monitor,
        open_page(browser, monitor.url) as page,
    ):
        alert, trigger = page.get_by_role("alert"), page.get_by_role("button", name="Focus now")

        def expect_live():
            expect(alert).to_be_hidden()
            expect(trigger).to_be_enabled()
            expect(page.locator("#stage-note")).to_be_hidden()
            expect(page.locator("#image")).to_have_js_property("height", 616)

        expect(alert).to_contain_text("no daemon is listening")
        daemon.start()
        expect_live()
        expect(page.locator("#restart")).to_be_hidden()
        for size in [(320, 568), (844, 390), (1280, 720)]:
            check_layout(page, *size)
        daemon.client.request("WINDOW 0.1 0.2 0.3 0.4")
        daemon.client.move_to_code(222, manual=True)
        expect(page.locator("#lens")).to_have_text("222")
        trigger.focus()

        daemon.process.send_signal(signal.SIGSTOP)
        expect(alert).to_contain_text("the daemon did not answer")
        daemon.process.kill()
        expect(alert).to_contain_text("no daemon is listening")
        expect(trigger).to_be_disabled()
        expect(page.locator("#stage-note")).to_have_text("Not live")
        expect(page.locator("#state")).to_have_text("–")
        daemon.start()
        expect_live()
        expect(trigger).to_be_focused()
        expect(page.locator("#restart")).to_contain_text("were reset: windows, mode, lens position")
        click_button(page, "Restore settings")
        daemon.wait_for_status(mode="manual", lens=222, window=(0.1, 0.2, 0.3, 0.4))

        monitor.stop()
        expect(alert).to_contain_text("The monitor cannot be reached")
        with MonitorProcess(daemon.socket, monitor.port) as restarted:
            expect(alert).to_contain_text("open the address that pdaf monitor printed")
            page.goto(restarted.url)
            expect_live()


def test_a_sockets_name_stays_text(browser, tmp_path):
    with MonitorProcess(tmp_path / "<b>é") as monitor, open_page(browser, monitor.url) as page:
        expect(page.get_by_role("alert")).to_contain_text("<b>é")


def test_another_site_cannot_read_command_or_frame_the_page(browser, daemon, monitor, tmp_path):
    send_requests = """async ([base, key]) => {
        const headers = { Authorization: `Bearer ${key}` };
        const post = { method: "POST", body: "TRIGGER" };
        const requests = [["image", { headers }], ["control", { headers, ...post }],
                          ["control", { mode: "no-cors", ...post }]];
        const responses = requests.map(([path, options]) => fetch(base + path, options));
        return (await Promise.allSettled(responses)).map((result) => result.status);
    }"""
    cycle = daemon.client.status().cycle
    (tmp_path / "index.html").write_text(f'<iframe src="{monitor.url}"></iframe>')
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site, browser.new_page() as page:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
        assert page.frames[1].locator("#stage").count() == 0
        base = f"http://127.0.0.1:{monitor.port}/api/"
        assert page.evaluate(send_requests, [base, monitor.key]) == ["rejected"] * 3
        assert page.goto(monitor.url.replace("127.0.0.1", "rebound.test")).status == 403
    assert daemon.client.status().cycle == cycle
