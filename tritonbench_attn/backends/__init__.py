"""The registry of backends: what each declares, which of them run, and how one is called."""
