"""Learns a model's attention layers by running its own implementation without weights."""
