"""`pdaf ctl`. Scripts call it often, so nothing that it imports may need numpy or pydantic."""

import itertools
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import Any

import click

from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import write_atomically
from pdaf_hw.window import DEFAULT_WINDOW, WeightedWindow, Window
from pdaf_service.cli.options.types import FILE, PATH
from pdaf_service.cli.output_validation import make_signature_kind, validate_outputs
from pdaf_service.cli.runner import json_option, print_json
from pdaf_service.client import Client
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import EVENT_FIELDS, Refusal, Report, Status, format_value
from pdaf_service.protocol.upload import MAX_UPLOAD_BYTES

STILL_KINDS = {
    "jpg": make_signature_kind("a JPEG image", rb"\xff\xd8\xff", (".jpg", ".jpeg")),
    "dng": make_signature_kind("a DNG image", rb"II\*\0|MM\0\*", (".dng",)),
}
SWITCH = click.Choice(["on", "off"], case_sensitive=False)

socket_option = click.option(
    "--socket",
    "socket_path",
    type=PATH,
    help="The daemon's socket. [default: $PDAF_SOCKET, your own daemon's, or the system's]",
)
wait_option = click.option(
    "--wait", is_flag=True, help="Return when the lens is at rest; exit 1 on failure or a fault."
)


@click.group(invoke_without_command=True)
@socket_option
@click.option(
    "--connect-timeout",
    type=click.FloatRange(0, 3600),
    default=0,
    metavar="SECONDS",
    help="Wait for a daemon that is still starting.",
)
@json_option
@click.pass_context
def command(context: click.Context, /, **options: Any) -> None:
    """Command a running daemon. With no command, show its status."""
    context.obj = options
    if context.invoked_subcommand is None:
        context.invoke(show_status)


def add_subcommand(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Register a function that takes a `Client`. Its result is printed; None prints the status."""

    def decorate(action: Callable[..., Any]) -> click.Command:
        # Unknown options are passed on as arguments, because negative numbers resemble them.
        @command.command(name, context_settings={"ignore_unknown_options": True})
        @socket_option
        @json_option
        @wraps(action)
        def run_action(socket_path: Path | None, as_json: bool, **arguments: Any) -> None:
            options = click.get_current_context().obj
            options["as_json"] |= as_json
            socket_path = socket_path or options["socket_path"]
            with Client(socket_path, connect_timeout_s=options["connect_timeout"]) as client:
                result = action(client, **arguments) or client.status()
            table = result if isinstance(result, dict) else asdict(result)
            _print_table(table, options["as_json"])
            if arguments.get("wait") and table["state"] in ("failed", "fault", "standby"):
                click.get_current_context().exit(1)

        return run_action

    return decorate


def _print_table(table: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(table)
        return
    for key, value in table.items():
        for item in (value or [None]) if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item = " ".join(f"{name}={format_value(field)}" for name, field in item.items())
            click.echo(f"{key:<15}{format_value(item)}")


def _make_choice_argument(choices: tuple[str, ...]) -> Callable[..., Any]:
    return click.argument("choice", type=click.Choice(choices, case_sensitive=False))


def _parse_numbers(words: tuple[str, ...], names: str) -> list[float] | None:
    """Return one number for each of `names`, or None for `default`. Commas count as spaces."""
    words = tuple(" ".join(words).lower().replace(",", " ").split())
    if words == ("default",):
        return None
    try:
        return [float(word) for word, _ in zip(words, names.split(), strict=True)]
    except ValueError:
        raise InputError(f"give the numbers {names}; got '{' '.join(words)}'") from None


@add_subcommand("status")
def show_status(client: Client) -> None:
    """Show the state, the lens position and the main settings."""


@add_subcommand("settings")
def show_settings(client: Client) -> Report:
    """Show the tracking, exposure and standby settings."""
    return client.get_settings()


@add_subcommand("identify")
def show_identity(client: Client) -> Report:
    """Show the version, the module, and the unit, profile and actor in use."""
    return client.identify()


@add_subcommand("counters")
def show_counters(client: Client) -> Report:
    """Show dropped frames, link errors and the loop's latency."""
    return client.counters()


@add_subcommand("media")
def show_media(client: Client) -> Report:
    """Show the video's state, and the numbers of video frames and stills."""
    return client.get_media_counters()


@add_subcommand("subjects")
def show_subjects(client: Client) -> dict[str, Any]:
    """Show the tracked window, and each detected subject with its distance."""
    return asdict(client.get_tracking()) | {"subjects": list(map(asdict, client.get_subjects()))}


@add_subcommand("mode")
@_make_choice_argument(messages.MODES)
def set_mode(client: Client, choice: str) -> None:
    """Choose manual, auto (one cycle for each trigger) or continuous focus."""
    client.set_mode(choice)


@add_subcommand("sensitivity")
@_make_choice_argument(messages.SENSITIVITIES)
def set_sensitivity(client: Client, choice: str) -> None:
    """Choose how readily continuous mode refocuses."""
    client.set_sensitivity(choice)


@add_subcommand("speed")
@_make_choice_argument(messages.SPEEDS)
def set_speed(client: Client, choice: str) -> Report:
    """Choose smooth or fast lens movement."""
    client.set_speed(choice)
    return client.get_settings()


@add_subcommand("range")
@_make_choice_argument(messages.RANGES)
def set_range(client: Client, choice: str) -> Report:
    """Choose the distances that autofocus searches."""
    client.set_range(choice)
    return client.get_settings()


@add_subcommand("pause")
@click.argument(
    "choice", type=click.Choice(messages.PAUSE_ACTIONS, case_sensitive=False), default="immediate"
)
def set_pause(client: Client, choice: str) -> Report:
    """Pause continuous mode, at once or after the current scan; or resume it."""
    client.set_pause(choice)
    return client.get_settings()


@add_subcommand("transition")
@click.argument("seconds", type=float)
def set_transition_time(client: Client, seconds: float) -> Report:
    """Set how long continuous mode takes to move to another subject."""
    client.set_transition_time(seconds)
    return client.get_settings()


@add_subcommand("hold")
@click.argument("seconds", metavar="SECONDS|default")
def set_hold_time(client: Client, seconds: str) -> Report:
    """Set how long continuous mode ignores an occluder."""
    numbers = _parse_numbers((seconds,), "SECONDS")
    client.set_hold_time(numbers[0] if numbers else None)
    return client.get_settings()


@add_subcommand("priority")
@_make_choice_argument(messages.PRIORITIES)
def set_priority(client: Client, choice: str) -> Report:
    """Choose which of several subjects to focus on."""
    client.set_priority(choice)
    return client.get_settings()


@add_subcommand("track")
@click.argument("switch", type=SWITCH)
def set_tracking(client: Client, switch: str) -> Report:
    """Make the window follow its subject across the image."""
    client.set_tracking(switch == "on")
    return client.get_settings()


@add_subcommand("trigger")
@wait_option
def trigger_cycle(client: Client, wait: bool) -> Status | None:
    """Start a focus cycle."""
    client.trigger()
    return client.wait() if wait else None


@add_subcommand("cancel")
def cancel_cycle(client: Client) -> None:
    """End the focus cycle, and hold the lens."""
    client.cancel()


@add_subcommand("window")
@click.argument("sides", nargs=-1, metavar="X Y WIDTH HEIGHT | default")
def set_window(client: Client, sides: tuple[str, ...]) -> None:
    """Focus on one window, in fractions of the image from its top left."""
    numbers = _parse_numbers(sides, "X Y WIDTH HEIGHT")
    client.set_window(Window(*numbers) if numbers else None)


@add_subcommand("windows")
@click.argument("words", nargs=-1, metavar="[X,Y,WIDTH,HEIGHT[,WEIGHT]]...")
def set_windows(client: Client, words: tuple[str, ...]) -> dict[str, Any]:
    """Focus on up to 10 windows, with weights from 1 to 99. With no argument, list them."""
    windows = []
    for word in words:
        word += ",1" * (word.count(",") == 3)
        *sides, weight = _parse_numbers((word,), "X Y WIDTH HEIGHT WEIGHT") or [1]
        windows.append(WeightedWindow(Window(*sides) if sides else DEFAULT_WINDOW, weight))
    if windows:
        client.set_windows(windows)
    entries = client.get_windows()
    return {"windows": [{"window": entry.window, "weight": entry.weight} for entry in entries]}


@add_subcommand("limits")
@click.argument("ends", nargs=-1, metavar="FAR NEAR | default")
def set_limits(client: Client, ends: tuple[str, ...]) -> None:
    """Keep the lens between two distances, in dioptres."""
    numbers = _parse_numbers(ends, "FAR NEAR")
    client.set_limits((numbers[0], numbers[1]) if numbers else None)


@add_subcommand("move")
@click.option("--dioptres", type=float, help="1 / distance in metres; 0 is infinity.")
@click.option("--code", type=int, help="The lens driver's own number.")
@wait_option
def move_lens(
    client: Client, dioptres: float | None, code: int | None, wait: bool
) -> Status | None:
    """Move the lens, in manual or auto mode."""
    if code is not None and dioptres is None:
        client.move_to_code(code)
    elif dioptres is not None and code is None:
        client.move_to_dioptres(dioptres)
    else:
        raise InputError("give one of --dioptres and --code")
    return client.wait() if wait else None


@add_subcommand("exposure")
@click.argument("exposure", metavar="MILLISECONDS|auto")
@click.option("--gain", type=float, help="The analogue gain. [default: the minimum]")
def set_exposure(client: Client, exposure: str, gain: float | None) -> Report:
    """Fix the exposure time and gain, or select automatic exposure."""
    numbers = None if exposure.lower() == "auto" else _parse_numbers((exposure,), "MILLISECONDS")
    client.set_exposure(numbers[0] if numbers else None, gain)
    return client.get_settings()


@add_subcommand("sharpness")
@click.argument("sides", nargs=-1, metavar="[X Y WIDTH HEIGHT]")
def measure_sharpness(client: Client, sides: tuple[str, ...]) -> Report:
    """Measure a window's sharpness, by default the first focus window's."""
    numbers = _parse_numbers(sides, "X Y WIDTH HEIGHT") if sides else None
    return client.measure_sharpness(Window(*numbers) if numbers else None)


@add_subcommand("standby")
@click.argument("switch", type=SWITCH, default="on")
def set_standby(client: Client, switch: str) -> None:
    """Release the camera and the lens for other programs; `off` resumes."""
    client.set_standby(switch == "on")


@add_subcommand("capture")
@click.option(
    "--out",
    "output_path",
    type=FILE,
    help="A .jpg or .dng file. [default: a new name in the daemon's capture directory]",
)
@click.option("--dng", is_flag=True, help="Without --out, write DNG in place of JPEG.")
@click.option("--focus", "focus_first", is_flag=True, help="Focus first; exit 1 if that fails.")
@click.option(
    "--bracket",
    type=(click.IntRange(2, messages.MAX_BRACKET_COUNT), float, float),
    metavar="COUNT FAR NEAR",
    help="Take COUNT stills from FAR to NEAR dioptres, as NAME-01.jpg and so on.",
)
def capture_stills(
    client: Client,
    output_path: Path | None,
    dng: bool,
    focus_first: bool,
    bracket: tuple[int, float, float] | None,
) -> dict[str, Any]:
    """Take a full-size colour still, with the lens at rest."""
    if focus_first and bracket:
        raise InputError("give at most one of --focus and --bracket")
    paths = [output_path] if output_path else []
    if output_path and output_path.suffix.lower() not in (".jpg", ".jpeg", ".dng"):
        raise InputError(f"--out must end in .jpg or .dng, got {output_path}")
    if output_path and bracket:
        stems = (f"{output_path.stem}-{index + 1:02}" for index in range(bracket[0]))
        paths = [output_path.with_stem(stem) for stem in stems]
    still_format = "dng" if dng or (paths and paths[0].suffix.lower() == ".dng") else "jpg"
    validate_outputs(*((path, STILL_KINDS[still_format]) for path in paths))
    try:
        names = client.capture_stills(still_format, focus_first, bracket, download=bool(paths))
    except Refusal as refusal:
        if refusal.code != "FOCUS":
            raise
        click.echo(f"error: {refusal}", err=True)
        click.get_current_context().exit(1)
    for name, path in zip(names, paths, strict=False):
        write_atomically(path, client.read_still(name))
    return {"files": list(map(str, paths)) or names}


@add_subcommand("store")
def store_settings(client: Client) -> dict[str, Any]:
    """Keep the current settings across restarts."""
    client.store_settings()
    return {"stored": True}


@add_subcommand("reset")
@_make_choice_argument(messages.RESET_SCOPES)
def reset_state(client: Client, choice: str) -> None:
    """Erase the stored settings, presets or uploads; `factory` erases all three."""
    client.reset_state(choice)


@add_subcommand("preset")
@_make_choice_argument(("set", "recall", "clear"))
@click.argument("index", type=click.IntRange(0, messages.MAX_PRESET_INDEX))
@wait_option
def use_preset(client: Client, choice: str, index: int, wait: bool) -> Status | None:
    """Store, recall or clear a preset of the mode, windows and lens position."""
    client.request(f"PRESET {choice} {index}")
    return client.wait() if wait else None


@add_subcommand("upload")
@_make_choice_argument(messages.UPLOAD_KINDS)
@click.argument("path", type=FILE)
def upload_file(client: Client, choice: str, path: Path) -> Report:
    """Replace the profile or the actor, if the new one passes a trial on the current scene."""
    with path.open("rb") as file:
        content = file.read(MAX_UPLOAD_BYTES[choice] + 1)
    if len(content) > MAX_UPLOAD_BYTES[choice]:
        raise InputError(f"{path} is over the limit of {MAX_UPLOAD_BYTES[choice] >> 20} MiB")
    client.upload_file(choice, content)
    return client.identify()


@add_subcommand("save")
def save_recording(client: Client) -> dict[str, Any]:
    """Save the flight recorder's ring in the daemon's recordings directory."""
    return {"file": client.save_recording()}


@add_subcommand("watch")
@click.argument("topics", nargs=-1, type=click.Choice(messages.TOPICS, case_sensitive=False))
@click.option("--count", type=click.IntRange(1), help="Stop after this many events.")
def watch_events(client: Client, topics: tuple[str, ...], count: int | None) -> None:
    """Print events, one per line. The default topics are state and lens."""
    context = click.get_current_context()
    client.subscribe(*topics or ("state", "lens"))
    for _ in range(count) if count else itertools.count():
        while (event := client.next_event(60)) is None:
            pass
        report, keys = event.tracking or event.status, EVENT_FIELDS[event.topic]
        if context.obj["as_json"]:
            print_json({"event": event.topic} | {key: getattr(report, key) for key in keys})
        else:
            click.echo(f"{event.topic:<5} {report.to_text(*keys)}")
    context.exit()
