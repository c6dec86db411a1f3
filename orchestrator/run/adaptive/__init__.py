"""Adds trials to a running sweep and prunes others, as `orchestrator.search` advises."""
