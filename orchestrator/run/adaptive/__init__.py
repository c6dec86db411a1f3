"""Adds trials to a running sweep, as `orchestrator.search` advises, and prunes others."""
