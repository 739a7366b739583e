"""The backlash of a lens or stage."""


def apply_backlash(position: float, command: float, backlash: float) -> float:
    """Return where a mechanism at `position` rests after `command`.

    `backlash` is the gap between the positions that one command gives from above and from below.
    """
    return min(max(position, command - backlash / 2), command + backlash / 2)
