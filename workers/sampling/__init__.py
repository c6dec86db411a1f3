"""Prompts in, episodes out."""
