"""Describing the best trial of a sweep, and sending it out."""
