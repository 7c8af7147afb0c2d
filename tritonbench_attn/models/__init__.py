"""Reads a model's config.json, and finds the attention layers that it describes."""
