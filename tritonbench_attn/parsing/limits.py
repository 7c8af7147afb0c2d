"""Bounds on what users supply, far above real use, so that a mistake is refused at once."""

MAX_CASES = 100_000
MAX_SEQUENCES = 65_536  # in one list of lengths
MAX_TOTAL_SEQUENCES = 5_000_000  # in all the lists of a file, or of a run
MAX_FILE_BYTES = 8 << 20  # a shape file, a suite or a config.json
MAX_VALUES = 1_000_000  # in one file, with YAML aliases written out
MAX_DEPTH = 32
MAX_CAPTURE_BYTES = 16 << 30  # a recording is held in memory until it is written
