"""Preference optimisation: DPO on pairs, and KTO on single labels."""
