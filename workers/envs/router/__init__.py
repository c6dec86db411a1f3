"""The router: an environment in which a small policy answers by directing larger models. It imports no torch."""
