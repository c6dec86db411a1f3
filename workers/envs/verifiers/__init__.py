"""Plays the episodes of a verifiers environment, which runs in an interpreter of its own."""
