"""Checks the trainer on a GPU. A check is a module with a `run(bench)` that yields rows, and is named in `CHECKS`."""

CHECKS = ("gradients", "sampling", "resume", "memory", "speed", "sharding")
