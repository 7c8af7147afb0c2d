"""Linear attention: a state for each head, which every token decays, writes to and reads."""
