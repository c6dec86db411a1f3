"""Ways to train. Each makes batches and a loss for the one loop."""
