"""Translates tritonbench's flags, outputs and run configs to and from our own."""
