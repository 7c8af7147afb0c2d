"""Compares code with its earlier self: `run --against`, `bisect` and `compare`."""
