"""The bridge's side of the lens link: request bytes in, reply bytes out."""

from pdaf_hw.framing import REPLY_WORDS, UNSOLICITED, LineReader, encode_line

PROTOCOL = 1
FIRMWARE = "1.1.0"


class Link:
    """Serves `chip`, a `VcmDriver`. `code_range` narrows its range."""

    def __init__(self, chip, code_range=None, start_code=None) -> None:
        self._low, self._high = code_range or (0, chip.max_code)
        if not 0 <= self._low < self._high <= chip.max_code:
            raise ValueError(f"the {chip.name}'s codes are 0 to {chip.max_code}")
        start_code = chip.rest_code if start_code is None else start_code
        self._position = min(max(start_code, self._low), self._high)
        self._chip = chip
        self._is_awake = False
        self._is_identified = False
        self._reader = LineReader()

    def feed(self, data: bytes) -> bytes:
        """Execute the requests that `data` completes, and return the replies."""
        replies = b""
        for line in self._reader.feed(data):
            if line is None:
                replies += encode_line(UNSOLICITED, "ERR FRAME")
                continue
            words = line[1].upper().split()
            if words[0] in REPLY_WORDS:
                continue
            reply = self._execute_request(words)
            # A host sends ID first, so one that has not was connected before this boot.
            if not self._is_identified:
                replies += encode_line(UNSOLICITED, "EVT RESTART")
            replies += encode_line(line[0], reply)
        return replies

    def _execute_request(self, words: list[str]) -> str:
        try:
            if words == ["ID"]:
                self._is_identified = True
                name = self._chip.name
                return f"OK pdaf-bridge {PROTOCOL} {FIRMWARE} {name} {self._low} {self._high}"
            if words == ["POS"]:
                if self._is_awake:
                    self._chip.probe()
                else:
                    self._move_lens(self._position)
            elif words[0] == "MOVE" and len(words) == 2 and words[1].isdigit():
                if not self._low <= int(words[1]) <= self._high:
                    return "ERR RANGE"
                self._move_lens(int(words[1]))
            else:
                return "ERR COMMAND"
        except OSError:
            self._is_awake = False  # it may have lost power, and with it the code
            return "ERR CHIP"
        return f"OK {self._position}"

    def _move_lens(self, code: int) -> None:
        if not self._is_awake:
            self._chip.wake()
        self._chip.write(code)
        self._is_awake = True
        self._position = code
