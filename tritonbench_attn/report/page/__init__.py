"""The HTML report: one file, with its scripts inside, that needs no network."""
