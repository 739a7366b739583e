"""The grammar of the native protocol's requests: words in, commands out."""

import re

from pdaf_hw.errors import InputError
from pdaf_hw.window import DEFAULT_WINDOW, WeightedWindow, Window
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Command, DeferredCommand, Refusal

CHOICE_PARAMETERS = {
    "speed": messages.SPEEDS,
    "range": messages.RANGES,
    "pause": messages.PAUSE_ACTIONS,
    "priority": messages.PRIORITIES,
}
USAGE = {
    "id": "ID",
    "status": "STATUS",
    "settings": "SETTINGS",
    "counters": "COUNTERS",
    "tracking": "TRACKING",
    "subject": "SUBJECT INDEX",
    "mode": "MODE " + "|".join(messages.MODES),
    "sensitivity": "SENSITIVITY " + "|".join(messages.SENSITIVITIES),
    **{name: f"{name.upper()} {'|'.join(words)}" for name, words in CHOICE_PARAMETERS.items()},
    "transition": "TRANSITION SECONDS",
    "hold": "HOLD SECONDS, or HOLD default",
    "track": "TRACK on|off",
    "trigger": "TRIGGER",
    "cancel": "CANCEL",
    "window": "WINDOW X Y WIDTH HEIGHT, or WINDOW default",
    "windows": "WINDOWS X,Y,WIDTH,HEIGHT[,WEIGHT]..., or WINDOWS INDEX",
    "limits": "LIMITS FAR NEAR, or LIMITS default",
    "move": "MOVE code CODE, or MOVE dioptres DIOPTRES",
    "subscribe": f"SUBSCRIBE with any of {' '.join(messages.TOPICS)}, or SUBSCRIBE none",
    "save": "SAVE",
    "preview": "PREVIEW",
    "image": "IMAGE [X Y]",
    "exposure": "EXPOSURE MILLISECONDS [GAIN], or EXPOSURE auto",
    "sharpness": "SHARPNESS [X Y WIDTH HEIGHT]",
    "standby": "STANDBY on|off",
    "capture": "CAPTURE [jpg|dng] [focus | bracket COUNT FAR NEAR] [download]",
    "read": "READ NAME OFFSET",
    "media": "MEDIA",
    "store": "STORE",
    "reset": "RESET " + "|".join(messages.RESET_SCOPES),
    "preset": "PRESET set|recall|clear INDEX",
    "upload": "UPLOAD begin profile|actor SIZE CRC32, data OFFSET BASE64, commit or abort",
}
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)")


def split_request(text: str) -> list[str]:
    """Return the words of `text`, in lower case except for an upload's base64."""
    words = text.lower().split()
    return words[:3] + text.split()[3:] if words[:2] == ["upload", "data"] else words


def parse_decimal(word: str) -> float:
    if not _DECIMAL.fullmatch(word):
        raise Refusal("ARGUMENT", f"a number is plain decimal, such as 2.5; got {word[:20]}")
    return float(word)


def parse_integer(word: str, name: str, minimum: int, maximum: int) -> int:
    """Return the integer argument `name`, which must lie in `minimum` to `maximum`."""
    if not word.removeprefix("-").isdigit():
        raise Refusal("ARGUMENT", f"{name} must be an integer, got {word[:20]}")
    if not minimum <= int(word) <= maximum:
        raise Refusal("RANGE", f"{name} must be {minimum} to {maximum}, got {word[:20]}")
    return int(word)


def _parse_window(words: list[str]) -> Window:
    sides = [parse_decimal(word) for word in words]
    try:
        return Window(*sides)
    except InputError as error:
        raise Refusal("RANGE", str(error)) from None


def _parse_weighted_window(word: str) -> WeightedWindow:
    numbers = word.split(",")
    if len(numbers) not in (4, 5):
        raise Refusal("ARGUMENT", f"use {USAGE['windows']}")
    weight = parse_integer([*numbers, "1"][4], "WEIGHT", 1, messages.MAX_WINDOW_WEIGHT)
    return WeightedWindow(_parse_window(numbers[:4]), weight)


def _parse_capture(words: list[str]) -> messages.CaptureStill:
    has_format = bool(words) and words[0] in messages.STILL_FORMATS
    still_format = words[0] if has_format else "jpg"
    download = words[-1:] == ["download"]
    match words[has_format : len(words) - download]:
        case [] | ["focus"] as rest:
            return messages.CaptureStill(still_format, focus_first=bool(rest), download=download)
        case ["bracket", count, far, near]:
            ends = parse_decimal(far), parse_decimal(near)
            bracket = parse_integer(count, "COUNT", 2, messages.MAX_BRACKET_COUNT), *ends
            return messages.CaptureStill(still_format, bracket=bracket, download=download)
    raise Refusal("ARGUMENT", f"use {USAGE['capture']}")


def parse_command(words: list[str]) -> Command | DeferredCommand:
    """Return the command that `words`, from `split_request`, give. Raises `Refusal`."""
    match words:
        case ["mode", mode] if mode in messages.MODES:
            return messages.SetMode(mode)
        case ["sensitivity", sensitivity] if sensitivity in messages.SENSITIVITIES:
            return messages.SetSensitivity(sensitivity)
        case [name, choice] if choice in CHOICE_PARAMETERS.get(name, ()):
            return messages.SetParameter(name, choice)
        case ["hold", "default"]:
            return messages.SetParameter("hold_s", None)
        case ["transition" | "hold" as name, seconds]:
            return messages.SetParameter(f"{name}_s", parse_decimal(seconds))
        case ["track", "on" | "off" as switch]:
            return messages.SetParameter("track", switch == "on")
        case ["trigger"]:
            return messages.Trigger()
        case ["cancel"]:
            return messages.Cancel()
        case ["window", "default"]:
            return messages.SetWindow(DEFAULT_WINDOW)
        case ["window", _, _, _, _]:
            return messages.SetWindow(_parse_window(words[1:]))
        case ["windows", _, *_]:
            return messages.SetWindows(tuple(map(_parse_weighted_window, words[1:])))
        case ["limits", "default"]:
            return messages.SetLimits(None)
        case ["limits", far, near]:
            return messages.SetLimits((parse_decimal(far), parse_decimal(near)))
        case ["move", "code", word] | ["move", "code", word, "manual"]:
            code = parse_integer(word, "CODE", -(2**31), 2**31)
            return messages.MoveToCode(code, manual=words[-1] == "manual")
        case ["move", "dioptres", dioptres] | ["move", "dioptres", dioptres, "manual"]:
            return messages.MoveToDioptres(parse_decimal(dioptres), manual=words[-1] == "manual")
        case ["save"]:
            return messages.SaveRecording()
        case ["preview"]:
            return messages.RenderPreview()
        case ["image"]:
            return messages.RenderImage()
        case ["image", x, y]:
            return messages.RenderImage((parse_decimal(x), parse_decimal(y)))
        case ["exposure", "auto"]:
            return messages.SetExposure(None)
        case ["exposure", _] | ["exposure", _, _]:
            return messages.SetExposure(*map(parse_decimal, words[1:]))
        case ["sharpness"]:
            return messages.MeasureSharpness()
        case ["sharpness", _, _, _, _]:
            return messages.MeasureSharpness(_parse_window(words[1:]))
        case ["standby", "on" | "off" as switch]:
            return messages.SetStandby(switch == "on")
        case ["capture", *arguments]:
            return _parse_capture(arguments)
        case ["read", name, offset]:
            return messages.ReadStill(name, parse_integer(offset, "OFFSET", 0, 2**32))
        case ["store"]:
            return messages.StoreSettings()
        case ["reset", scope] if scope in messages.RESET_SCOPES:
            return messages.Reset(scope)
        case ["preset", "set" | "recall" | "clear" as action, index_word]:
            index = parse_integer(index_word, "INDEX", 0, messages.MAX_PRESET_INDEX)
            if action == "recall":
                return messages.RecallPreset(index)
            return messages.SetPreset(index) if action == "set" else messages.ClearPreset(index)
        case ["upload", "commit"]:
            return messages.CommitUpload()
        case [verb, *_] if verb in USAGE:
            raise Refusal("ARGUMENT", f"use {USAGE[verb]}")
    raise Refusal("COMMAND", "unknown command")
