"""Judges one backend on one case. `run` and `check` share it."""
