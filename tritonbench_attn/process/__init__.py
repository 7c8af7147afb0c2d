"""Worker processes, which hold torch and the backends, and how the parent talks to them."""
