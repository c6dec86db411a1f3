"""Calls to models behind OpenAI-compatible endpoints, and what they cost."""
