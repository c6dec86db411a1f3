"""Plays the episodes of an OpenEnv server."""
