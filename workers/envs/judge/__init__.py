"""A part of a reward that asks a model, through the router's client and ledger."""
