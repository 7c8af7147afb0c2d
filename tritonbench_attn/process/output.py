"""Passes what a worker prints on to stderr, up to a limit."""

import contextlib
import os
import re
import sys
import threading
from typing import IO

LIMIT_BYTES = 32 * 1024
_TAIL_BYTES = 2048
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class OutputRelay:
    """Relays a pipe from a thread. It always reads, so a flood cannot block the worker."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._tail = b""
        self._thread = threading.Thread(target=self._relay, args=(pipe,), daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._thread.join(1)

    def last_words(self) -> str:
        return " ".join(_printable(self._tail).split())[-200:]

    def _relay(self, pipe: IO[bytes]) -> None:
        room = LIMIT_BYTES
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                if room <= 0:
                    continue
                text = _printable(data[:room])
                room -= len(data)
                if room <= 0:
                    text += "\n[the rest of this worker's output is not shown]\n"
                with contextlib.suppress(OSError, ValueError):
                    sys.stderr.write(text)
                    sys.stderr.flush()


def _printable(data: bytes) -> str:
    return _CONTROL_CHARACTERS.sub("", data.decode(errors="replace"))
