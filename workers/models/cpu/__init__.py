"""Kernels and weight storage that only speed up a CPU."""
