class StageError(Exception):
    """A failure that the user can mend. It is shown as one message, with no traceback."""
