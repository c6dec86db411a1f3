"""Runs a plan: the scheduler decides, the driver acts, Ray carries, and a guard runs each command."""
