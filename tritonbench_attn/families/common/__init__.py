"""Parts that every family builds on, and that the engine need not know."""
