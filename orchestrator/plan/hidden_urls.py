"""Takes the URLs of `sweep.notify` out of a config file or an override as it is read, and leaves a name for each.

All that is stored, keyed or printed then has only the name. For reruns, the URL is kept in the user's own folder.
"""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

NAME = re.compile(r"hidden-[0-9a-f]{12}")
_NO_SECRET = re.compile(rf"|null|Null|NULL|~|\?\?\?|{NAME.pattern}|\$\{{oc\.env:\s*\w+(,\s*null)?\}}")
_OVERRIDE = re.compile(r"([+~]*sweep\.notify(?:\.\d+)?=)(.*)", re.DOTALL)
_ITEM = re.compile(r"""'[^']*'|"[^"]*"|(?:\$\{[^}]*\}|[^,\s])+""")
# A setting that is commented out, with the items of its list.
_COMMENT = re.compile(r"#.*\bnotify[:=].*(?:\n *#[ #]*- .*)*")
_urls: dict[str, str] = {}


def hidden_in_override(text: str) -> str:
    """A `sweep.notify=` override with names in place of its URLs. Any other word stays as it is."""
    if not (found := _OVERRIDE.fullmatch(text)):
        return text
    start, value = found[1], found[2].strip()
    if value.startswith("[") and value.endswith("]"):
        return f"{start}[{','.join(_hidden_word(item) for item in _ITEM.findall(value[1:-1]))}]"
    return start + _hidden_word(value)


def hidden_in_file(text: str) -> str:
    if "notify" not in text:
        return text
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        # The error will quote a line. Its punctuation stays, since that may be what is wrong.
        return _blanked(text)
    scalars = [range(t.start_mark.index, t.end_mark.index) for t in yaml.scan(text) if isinstance(t, yaml.ScalarToken)]
    text = _COMMENT.sub(lambda m: m[0] if any(m.start() in span for span in scalars) else _blanked(m[0]), text)
    values = [value for sweep in _values_of(root, "sweep") for value in _values_of(sweep, "notify")]
    items = {item for value in values for item in (value.value if isinstance(value, yaml.SequenceNode) else [value])}
    for item in sorted(items, key=lambda item: -item.start_mark.index):
        if isinstance(item, yaml.ScalarNode) and not _NO_SECRET.fullmatch(item.value):
            start, end = item.start_mark.index, item.end_mark.index
            anchor = re.match(r"&\S+\s+", text[start:end])
            line_ends = "\n" * text.count("\n", start, end)  # Later lines keep their numbers.
            text = f"{text[:start]}{anchor[0] if anchor else ''}{_name_for(item.value.strip())}{line_ends}{text[end:]}"
    return text


def hidden_url(name: str) -> str | None:
    """None if neither this process nor an earlier launch by this user has seen it."""
    try:
        return _urls.get(name) or (_private_folder() / name).read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return None


def keep_for_reruns(name: str) -> None:
    if name not in _urls:
        return
    (folder := _private_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = folder / f".{os.urandom(6).hex()}.partial"
    partial.touch(mode=0o600)
    partial.write_text(_urls[name], encoding="utf-8", errors="surrogateescape")
    partial.replace(folder / name)


def _blanked(text: str) -> str:
    """The text with its URLs crossed out, at the same length."""
    return re.sub(r"(?<=://)\S+", lambda url: re.sub(r"\w", "x", url[0]), text)


def _private_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 - it never raises
    return Path(state, "sweep-orchestrator", "notify")


def _values_of(node: yaml.Node | None, key: str) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        yield from (value for name, value in node.value if name.value == key)


def _hidden_word(word: str) -> str:
    bare = word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word
    return word if _NO_SECRET.fullmatch(bare) else _name_for(bare)


@functools.cache
def _name_for(url: str) -> str:
    # The same URL has the same name in every launch. The hash is slow, since a URL may hold a weak password.
    digest = hashlib.pbkdf2_hmac("sha256", url.encode(errors="replace"), b"sweep.notify", 200_000)
    _urls[name := f"hidden-{digest.hex()[:12]}"] = url
    return name
