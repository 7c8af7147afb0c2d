"""The device that a worker runs on, and torch's global settings."""
