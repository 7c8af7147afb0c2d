"""The `capture` command and function, which record a real model's attention calls."""
