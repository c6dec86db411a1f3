"""What can be known of a model stage before anything is downloaded. No module here imports torch at its top."""
