"""The float64 reference, and the yardsticks that say how far an answer may stray from it."""
