"""Decides which stage runs next, and where. It reads no clock and no disk."""
