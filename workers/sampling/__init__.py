"""The samplers, and the one rollout: prompts in, episodes out."""
