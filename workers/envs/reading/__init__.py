"""Finds the answer in a reply: a marked text, a number, a choice or a formula."""
