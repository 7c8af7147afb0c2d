"""Finds what a Python caller has changed in memory, so that a worker can run what the caller has.

`survey.py` takes a fingerprint of each variable that a function can reach. `changes.py` has a new
process import the same modules and take them too. `copying.py` sends those that differ.
"""
