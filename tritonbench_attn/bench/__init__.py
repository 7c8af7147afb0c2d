"""The `run` command: it sweeps cases, and verifies and times each backend on them."""
