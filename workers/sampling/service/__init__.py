"""The inside of `workers.serve`: vLLM's own server, with a guard and a keeper of adapters in front of it."""
