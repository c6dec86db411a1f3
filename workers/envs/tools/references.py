"""Checks the value of `task.tools` without running the user's code."""

from typing import Any

from workers.envs.user_code import check_reference


def tool_references(given: Any) -> Any:
    """One name or a list, as a list. It raises ValueError, for a settings class to report."""
    references = [given] if isinstance(given, str) else given
    for reference in references if isinstance(references, list) else ():
        if not isinstance(reference, str) or ":" not in reference:
            raise ValueError(f"name each function or class as tools.py:NAME, not {reference!r}")
        check_reference(reference)
    return references or None
