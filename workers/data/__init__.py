"""Raw data in, problems out."""
