"""Watches a kernel's own code as it runs: which lines it reaches, and what it compares."""
