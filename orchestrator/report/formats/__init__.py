"""One module for each format of other runs' files. Any key may be missing, or hold a value of another kind."""
