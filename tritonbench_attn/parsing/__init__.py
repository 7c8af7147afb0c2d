"""Reads the text that users type in flags and save in files."""
