"""What the methods that learn from sampled episodes share."""
