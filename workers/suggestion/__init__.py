"""Guesses a task and its settings from a data file, for `init`."""
