"""Getting, loading, running and merging a model."""
