"""The driver's side of an attempt: from the look-up of its result until it is known how it ended."""
