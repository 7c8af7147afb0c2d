"""Softmax attention: its cases, backends, reference and probes."""
