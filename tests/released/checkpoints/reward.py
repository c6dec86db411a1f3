def score(reply):
    """Differs between a random model's replies, so that every step has a gradient."""
    return sum(reply.encode()) % 16 / 16
