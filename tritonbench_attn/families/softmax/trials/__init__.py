"""The parts that the probes build their trials from."""
