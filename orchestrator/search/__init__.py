"""Chooses which trials to run. It starts nothing and stores nothing."""
