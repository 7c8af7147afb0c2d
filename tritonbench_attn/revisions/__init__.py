"""The user's code as it was at another git revision."""
