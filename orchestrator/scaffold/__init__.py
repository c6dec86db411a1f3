"""Writes a first sweep for a data file or a script."""
