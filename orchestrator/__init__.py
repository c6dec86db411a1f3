"""Runs sweeps of ordinary commands on Ray. It knows nothing of training."""
