"""Shares calls out among the configurations of Triton's autotuners, so that each is tried."""

import zlib
from collections import Counter

from .launch_log import LaunchLog


class Spread:
    """Gives each trial the autotuners' configurations that have had the fewest."""

    def __init__(self) -> None:
        self._uses = Counter[str]()
        self.is_unfinished = False  # the latest trial could also run with one that has had none

    def rank(self, seed: int, name: str) -> tuple[int, int]:
        """Ties are shuffled, or two configurations would each keep to one dtype."""
        return self._uses[name], zlib.crc32(f"{name} {seed}".encode()) * 2654435761 % 2**32

    def count(self, log: LaunchLog) -> None:
        tried = [*log.chosen, *log.left_out]
        has_advanced = not all(self._uses[name] for name in tried)
        self._uses.update(tried)
        self.is_unfinished = has_advanced and not all(self._uses[name] for name in log.offered)
