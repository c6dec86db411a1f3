"""Recognises secrets, by their names and by their shapes, and blanks them."""

import os
import re
from collections.abc import Collection, Iterable
from typing import Any
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API_?|ACCESS_|PRIVATE_)KEYS?)($|_)|_KEY$"
    r"|(PASSWORD|PASSWD|PASSPHRASE|SECRET|APIKEY|(AUTH|ACCESS|API)TOKEN|(DB|SSH|SMTP|MAIL|REDIS|PROXY)_?PASS|_PWD)$"
)
_INNOCENT_NAME = re.compile(r"^NO_|(_PATH|_FILE|(^|_)(EOS|BOS|PAD|STOP|SPECIAL)_TOKEN)$")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/?#]+)(?=@[\w\[])")
_ISSUED = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{0,12}[A-Za-z0-9]{20}[\w-]*|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})")
_LABELLED = re.compile(
    r"((?:password|passwd|secret|api[_-]?key|(?:access|auth|hf|api)[_-]token|[?&]token)(?:=['\"]?|['\"]: ?['\"])"
    r"|authorization['\"]?: ?['\"]?(?:bearer|basic) )([^\s'\"&]+)",
    re.IGNORECASE,
)
# Anything shorter would blank out ordinary words.
_SHORTEST_SECRET = 6
_declared: set[str] = set()


def treat_as_secret(value: str) -> None:
    """For a secret that neither a variable's name nor its shape gives away."""
    _declared.add(value)


def declared_secrets() -> list[str]:
    return list(_declared)


def looks_secret(name: str) -> bool:
    return _SECRET_NAME.search(name.upper()) is not None and not _INNOCENT_NAME.search(name.upper())


def secret_values(also: Collection[str] = ()) -> list[str]:
    """What to blank out of anything quoted from a log."""
    values = [value for name, value in os.environ.items() if name in also or looks_secret(name)]
    values += declared_secrets()
    passwords = [password for value in (*os.environ.values(), *values) for password in url_passwords(value)]
    return [value for value in (*values, *passwords, *map(unquote, passwords)) if len(value) >= _SHORTEST_SECRET]


def url_passwords(text: str) -> list[str]:
    return [password for _, password in _URL_PASSWORD.findall(text)]


def labelled_values(text: str) -> list[str]:
    """What follows a label such as `api_key=` or `Authorization: Bearer`, anywhere in the text."""
    return [value for _, value in _LABELLED.findall(text)]


def has_issued_token(text: str) -> bool:
    return _ISSUED.search(text) is not None


def redacted_json(value: Any, secrets: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {name: redacted_json(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [redacted_json(item, secrets) for item in value]
    return redacted(value, secrets) if isinstance(value, str) else value


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _LABELLED.sub(r"\1***", _ISSUED.sub("***", _URL_PASSWORD.sub(r"\1***", text)))
