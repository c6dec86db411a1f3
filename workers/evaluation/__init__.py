"""Evaluating policies on held-out problems, and comparing them."""
