"""Merging the final model, describing the best trial of a sweep, and sending it out."""
