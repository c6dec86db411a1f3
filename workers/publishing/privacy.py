"""Takes secrets, host names and local paths out of what is uploaded."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workers.stage import markdown
from workers.stage.files import JsonObject

_BLANK = "***"
# Anything shorter would blank out ordinary words.
_SHORTEST_SECRET = 6
_SECRET_WORDS = r"(?:password|passwd|secret|credentials?|authorization|(?:api|access|private|secret)[_-]?key)"
_SECRET_NAME = re.compile(rf"(?:{_SECRET_WORDS}|token|pwd)$", re.IGNORECASE)
_AMBIGUOUS_NAME = re.compile(r"[_-](?:key|pass)$", re.IGNORECASE)
_HOST_NAME = re.compile(r"(?:^|[._-])host(?:name)?$", re.IGNORECASE)
_ORDINARY_NAME = re.compile(r"^(?:OLD)?PWD$|(?:^|[._-])(?:[be]os|pad|unk|sep|stop|first|per)[_-]token$")
_GIVEN_SECRET = re.compile(rf"""({_SECRET_WORDS}["']?(?:=|: ?["'])|\bBearer (?=\S{{12}}))[^\s"'`|]+""", re.IGNORECASE)
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,})")
_END = r"""[^\s"'`|<>()]"""
_URL = re.compile(rf"\b(?!https://huggingface\.co/[\w./-]*(?!{_END}))[a-z][a-z0-9+]*://{_END}+", re.IGNORECASE)
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?:\:\d+)?(?!\.?\w)")
# Two names at least, as a prompt's `/no_think` is no path.
_ROOTED = r"(?:~\w*|\.\.?|/[^\s/\"'`|<>()]+)/"
_PATH = re.compile(rf"""(?<![^\s"'`=:,;(\[*])\\?{_ROOTED}{_END}*""")
_QUOTED_PATH = re.compile(rf"""(?<=(["'`])){_ROOTED}[^"'`\n|]*(?=\1)""")
_WHOLE_PATH = re.compile(rf"{_ROOTED}.*")
# Commands and their errors may hold anything, in any form.
_PRIVATE_FIELDS = (
    "args",
    "overrides",
    "log",
    "path",
    "metrics",
    "host",
    "parts",
    "queue_reason",
    "error_message",
    "failure_analysis",
)


class Scrubber:
    """Learns from a sweep's manifest and from this machine what must not leave it."""

    def __init__(self, manifest: JsonObject) -> None:
        self._manifest = manifest
        secrets = {value for value in _secrets_in([manifest, dict(os.environ)]) if len(value) >= _SHORTEST_SECRET}
        self._secrets = sorted({*secrets, *map(markdown.text, secrets)}, key=len, reverse=True)
        folders = {manifest.get("root") or "", str(Path.cwd()), str(Path.home())}
        self._spaced_folders = sorted((folder for folder in folders if " " in folder), key=len, reverse=True)
        hosts = {platform.node(), *_hosts_in(manifest)}
        names = {*hosts, *(host.partition(".")[0] for host in hosts)}
        self._names = {name: "HOST" for name in names if re.search("[a-z]", name, re.IGNORECASE)}
        views = (manifest, manifest.get("whole_sweep") or {})
        numbers: dict[str, int] = {}
        for trial in (trial for view in views for trial in view.get("trials", ())):
            number = numbers.setdefault(trial["id"], len(numbers) + 1)
            # An id is made of its trial's values.
            if self.value(values := [trial.get("params"), trial.get("model_id")]) != values:
                self._names[trial["id"]] = f"trial-{number}"

    def manifest(self) -> JsonObject:
        public = _without_private_fields(self._manifest)
        public.update(root=None, dashboard=None, notices=[])
        if whole_sweep := public.get("whole_sweep"):
            public["whole_sweep"] = _without_private_fields(whole_sweep)
        return dict(self.value(public))

    def value(self, value: Any) -> Any:
        """A copy of any JSON value that is fit to upload."""
        if isinstance(value, dict):
            return {self.value(k): _BLANK if _is_secret(k, item) else self.value(item) for k, item in value.items()}
        if isinstance(value, list):
            return list(map(self.value, value))
        if not isinstance(value, str):
            return value
        return self.text(Path(value).name if _WHOLE_PATH.fullmatch(value) else value)

    def text(self, text: str) -> str:
        """The text without secrets, URLs and hosts. A path is cut down to its last name."""
        for secret in self._secrets:
            text = text.replace(secret, _BLANK)
        text = _GIVEN_SECRET.sub(rf"\1{_BLANK}", _TOKEN.sub(_BLANK, text))
        text = _ADDRESS.sub("HOST", _URL.sub("URL", text))
        for folder in self._spaced_folders:
            text = text.replace(folder, folder.replace(" ", "_"))
        for pattern in (_QUOTED_PATH, _PATH):
            text = pattern.sub(lambda match: Path(match[0]).name, text)
        for name in sorted((name for name in self._names if name in text), key=len, reverse=True):
            text = re.sub(rf"(?<![\w/-]){re.escape(name)}(?![\w/-])", self._names[name], text)
        return text


def _without_private_fields(view: JsonObject) -> JsonObject:
    lists = view.keys() & {"commands", "stages", "services"}
    return view | {name: [row | dict.fromkeys(row.keys() & _PRIVATE_FIELDS) for row in view[name]] for name in lists}


def _is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return type(value) is int and bool(re.search(f"{_SECRET_WORDS}$", name, re.IGNORECASE))
    if _SECRET_NAME.search(name):
        return not _ORDINARY_NAME.search(name)
    # `answer_key: solution` names a column.
    return bool(_AMBIGUOUS_NAME.search(name)) and not re.fullmatch("[a-z_]*", value)


def _hosts_in(value: object) -> Iterator[str]:
    for name, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from [item] if isinstance(item, str) and _HOST_NAME.search(str(name)) else _hosts_in(item)


def _secrets_in(value: object) -> Iterator[str]:
    """Values under a secret's name: in a mapping, after a flag, or in `NAME=VALUE`."""
    pairs: list[tuple[str, object]] = []
    if isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value, list):
        flags = ["", *(word if isinstance(word, str) and word.startswith("-") else "" for word in value)]
        pairs = list(zip(flags, value, strict=False))
    elif isinstance(value, str) and "=" in value:
        name, _, given = value.partition("=")
        yield from [given] * _is_secret(name, given)
    for name, item in pairs:
        yield from [str(item)] if _is_secret(name, item) and not str(item).startswith("--") else _secrets_in(item)
