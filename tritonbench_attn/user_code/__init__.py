"""Finds and imports the user's files and modules."""
