"""The `check` command: it runs a kernel through trials that expose known kinds of fault."""
