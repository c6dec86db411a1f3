"""Refuses a secret that is written out, since the config and the command line are stored with the results."""

import re
from collections.abc import Iterable
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.references import leaves
from orchestrator.redaction import (
    declared_secrets,
    has_issued_token,
    labelled_values,
    looks_secret,
    secret_values,
    url_passwords,
)

# In this field a token is more often a tokenizer's, and a key a column's.
_SURELY = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|PASS|_PWD|SECRET|(API|ACCESS|PRIVATE|SECRET|WANDB|OPENAI|LICENSE)_?KEYS?"
    r"|(AUTH|ACCESS|API|BEARER|HF|HUB|GH|GITHUB|GITLAB|SESSION|BOT|SLACK)_?TOKEN)$"
)
_PERHAPS = re.compile(r"(TOKEN|KEY|CREDENTIALS?)$")
_NOT = re.compile(r"(ANSWER|TEXT|LABEL|METRIC|SORT|CACHE|S3|OBJECT)_KEY")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:-]{12,}")
_NO_SECRET = re.compile(
    r"(|empty|none|null|true|false|dummy|fake|unused|test|local|ollama|no[t-][\w-]*|x+|\*+|\?{3}|[~./].*|.*[$\0].*)",
    re.IGNORECASE | re.DOTALL,
)
_FLAG = re.compile(r"(?:^|\s)(?:--([\w-]+)[= ]|(\w+)=)['\"]?([^\s'\"-][^\s'\"]*)")
_DEFAULT = re.compile(r"\$\{oc\.env:(\w+), *['\"]?([^'\"}]+)")
_AWS_KEY = re.compile(r"(?=.*\d)(?=.*[A-Z])[A-Za-z0-9/+]{40}")
_SURELY_NO_WORD = 16


def refuse_secrets(place: str, settings: Iterable[tuple[str, Any]]) -> None:
    exported = [value for value in secret_values() if len(value) >= _SURELY_NO_WORD and _RANDOM.fullmatch(value)]
    exported += declared_secrets()
    for start, node in settings:
        previous = ""
        for key, value in leaves(node, start):
            if re.fullmatch(r"sweep\.notify(\.\d+)?", key):  # `read_recipients` sees to it that none is stored.
                continue
            text = str(value) if isinstance(value, str | int) else ""
            name = re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2]
            flags = [(flag or variable, word) for flag, variable, word in _FLAG.findall(text)]
            named = [(name, text), (previous, text), *(flags if name in ("cmd", "check") else ())]
            named += [(label, default) for own, default in _DEFAULT.findall(text) for label in (name, own)]
            if (
                any(_is_secret(*pair) for pair in named)
                or any(_RANDOM.fullmatch(value.partition(",")[0]) for value in labelled_values(text))
                or any(not _NO_SECRET.fullmatch(password) for password in url_passwords(text))
                or has_issued_token(text)
                or any(secret in text for secret in exported)
            ):
                variable = re.sub(r"\W", "_", name).upper() if looks_secret(name) else "MY_SECRET"
                raise UsageError(
                    f"{place}{key} looks like a secret, and here it would be stored with the results. Take it out and "
                    f"export {variable}, which every stage gets. To rename it, write "
                    f'env: {{NAME: "${{oc.env:{variable}}}"}}.'
                )
            previous = text if text.startswith("--") and "=" not in text else ""


def _is_secret(name: str, value: str) -> bool:
    name = name.lstrip("+-").replace("-", "_").upper()
    if name.endswith("SECRET_ACCESS_KEY") and _AWS_KEY.fullmatch(value):  # It may start like a path.
        return True
    if not looks_secret(name) or _NO_SECRET.fullmatch(value) or value.startswith("--"):
        return False
    return bool(_SURELY.search(name) or (_PERHAPS.search(name) and _RANDOM.fullmatch(value) and not _NOT.search(name)))
