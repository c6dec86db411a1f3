"""Gives each stage its key, and makes one node of the stages that are equal."""
