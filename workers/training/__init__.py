"""The one loop, the learner, checkpoints and parallelism. Algorithms are in `workers.methods`."""
