"""How a launch departed from its sweep file."""

import yaml

from orchestrator.records import SegmentHeader

_CHANGING_NO_RESULT = ("cluster.", "root.", "sweep.name.")


def departures(header: SegmentHeader) -> frozenset[str]:
    """The file's name, and the settings that the launch and its reruns gave values other than the file's."""
    recipe = header["recipe"]
    own = _parsed(recipe["files"].get(f"sweep/{recipe['sweep']}", ""))
    found = {f"+sweep={recipe['sweep']}"}
    for override in {*recipe["overrides"], *(text for texts in recipe["amendments"].values() for text in texts)}:
        key, _, value = override.lstrip("+").partition("=")
        if not f"{key}.".startswith(_CHANGING_NO_RESULT) and not _holds(own, key, value):
            found.add(key)
    return frozenset(found)


def _holds(config: object, key: str, value: str) -> bool:
    for part in key.split("."):
        if not isinstance(config, dict) or part not in config:
            return False
        config = config[part]
    return config == _parsed(value)


def _parsed(text: str) -> object:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        return text
