"""Writes down what a launch does: its header, its journal, its manifest and its outcome."""
