"""Steers the Triton launches of a call: which configuration runs, and for which GPU."""
