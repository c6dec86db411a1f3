"""Chooses which trials to run, and which to give up. It starts nothing and stores nothing."""
