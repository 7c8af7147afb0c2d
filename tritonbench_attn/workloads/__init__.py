"""Turns flags, shape files, suites, models and captures into cases."""
