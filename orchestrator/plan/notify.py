"""Reads `sweep.notify`. No error quotes a URL."""

import functools
import importlib
import importlib.util
import logging
import os
import re
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.hidden_urls import NAME, hidden_url
from orchestrator.redaction import treat_as_secret

_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)(?:,\s*['\"]?([^}]*?)['\"]?)?\}")
_FORMS = 'Write it as a URL or "${oc.env:NAME}", or a list of those, in the sweep file or as sweep.notify=URL.'
_WITHOUT = "or do without messages: sweep.notify=null"


@dataclass(frozen=True)
class Recipient:
    setting: str
    """What the config has in place of the URL."""
    url: str = field(repr=False)


def read_recipients(given: Any) -> tuple[Recipient, ...]:
    """`given` is unresolved."""
    items = [item for item in (given if isinstance(given, list) else [given]) if item not in (None, "")]
    recipients = []
    for number, item in enumerate(items, 1):
        place = f"sweep.notify, URL {number}" if items[1:] else "sweep.notify"
        if url := _url(place, item):
            treat_as_secret(url)
            if importlib.util.find_spec("apprise") is None:
                raise UsageError(
                    f"sweep.notify needs Apprise. In the project's folder, run: pip install '.[notify]', {_WITHOUT}"
                )
            if not _is_understood(url):
                raise UsageError(
                    f"{place}: Apprise cannot use this URL, which is not shown since it is a secret. It looks like "
                    "slack://A/B/C or ntfy://TOPIC, and `apprise --details` lists every service's form."
                )
            recipients.append(Recipient(item, url))
    return tuple(recipients)


def _url(place: str, item: Any) -> str:
    """Empty for an optional variable that is not set."""
    variable = _VARIABLE.fullmatch(item) if isinstance(item, str) else None
    if variable and variable[2] in (None, "null"):
        text = item
    elif not isinstance(item, str) or not NAME.fullmatch(item):
        # It came by a way on which it was not hidden, and so would be stored.
        raise UsageError(f"{place}: in this form it would be stored with the results. {_FORMS}")
    elif (text := hidden_url(item)) is None:
        raise UsageError(
            f"{place}: its URL is a secret that was kept only for the user and machine that launched it. "
            f"Give it again, with sweep.notify=URL, {_WITHOUT}"
        )
    if "${" in _VARIABLE.sub("", text):
        raise UsageError(f"{place}: it cannot refer to other settings, which are stored with the results. {_FORMS}")

    def value_of(found: re.Match[str]) -> str:
        name, default = found.groups()
        if not (value := os.environ.get(name, "").strip()) and default is None:
            raise UsageError(f"{place}: the environment variable {name} is not set. Export it, {_WITHOUT}")
        return value or ("" if default == "null" else default)

    return _VARIABLE.sub(value_of, text)


@functools.cache
def _is_understood(url: str) -> bool:
    apprise, logger = importlib.import_module("apprise"), logging.getLogger("apprise")
    was_disabled, logger.disabled = logger.disabled, True  # Its complaints quote parts of the URL.
    try:
        return bool(apprise.Apprise().add(url))
    except Exception:  # Each service has a parser of its own, and what they raise may quote it too.
        return False
    finally:
        logger.disabled = was_disabled
