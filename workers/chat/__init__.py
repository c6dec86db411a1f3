"""Chat templates and loss masks."""
