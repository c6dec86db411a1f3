"""The user's Python functions, or a class of them, as an agent's environment."""
