"""Where the settings of two trials' stages differ, from the commands that they ran and from their receipts."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from orchestrator.records import Json, StageRow
from orchestrator.store.figures import flattened
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Receipt, read_verdict

POSITIONAL = "argument "
_RESULT_FOLDER = re.compile(r"/[^\"'=,]*?/stages/([\w.-]+)-[0-9a-f]{16}(\.\d+)?")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)


class Change(NamedTuple):
    stage: str
    name: str
    first: str | None
    second: str | None
    """None where it is not given."""


def stage_changes(
    root: Root, first: Mapping[str, StageRow], second: Mapping[str, StageRow]
) -> tuple[list[Change], list[str]]:
    """The changes, and the stages that cannot be compared because one of the two has no command yet."""
    changes, unknown = list[Change](), list[str]()
    for name in dict.fromkeys([*first, *second]):
        if name not in first or name not in second:
            changes.append(Change(name, "(the stage)", *("runs" if name in own else None for own in (first, second))))
        elif first[name] is not second[name]:
            pair = first[name], second[name]
            if not all(stage["args"] or stage["state"] == "ok" for stage in pair):
                unknown.append(name)
                continue
            ours, theirs = map(_given, pair)
            keyed = [_keyed(root, stage) for stage in pair]
            if keyed[0] is not None and keyed[1] is not None:
                ours, theirs = ours | keyed[0], theirs | keyed[1]
            differing = (key for key in ours | theirs if ours.get(key) != theirs.get(key))
            changes += [Change(name, key, ours.get(key), theirs.get(key)) for key in differing]
    return changes, unknown


def written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _given(stage: StageRow) -> dict[str, str]:
    if not stage["args"]:
        return {"from": stage["path"] or ""}
    # Results' folders differ whenever anything before them does.
    words = [_RESULT_FOLDER.sub(r"${out:\1}", word) for word in stage["args"]]
    values: Json = {"resources": stage.get("resources") or {}}
    for name, text in _named(words):
        values[name] = f"{written(values[name])} {text}" if name in values else _parsed(text)
    return {name: written(value) for name, value in flattened(values).items() if value is not None}


def _named(words: list[str]) -> Iterator[tuple[str, str]]:
    """Flags, `key=value` words, and the rest by position. A name comes once for each of its values."""
    flag = ""
    for place, (word, following) in enumerate(zip(words, [*words[1:], None], strict=True)):
        if found := _FLAG.fullmatch(word):
            flag = found[1].replace("-", "_")
            if found[2] is not None:
                yield flag, found[2]
            elif following is None or _FLAG.fullmatch(following):
                yield flag.removeprefix("no_"), "false" if flag.startswith("no_") else "true"
        elif found := _ASSIGNMENT.fullmatch(word):
            yield found[1], found[2]
        else:
            yield flag or f"{POSITIONAL}{place}", word
            # What follows the value of `python -m` or `bash -c` is not that flag's.
            flag = flag if len(flag) > 1 else ""


def _parsed(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("{"):
            return json.loads(text) or text
    return text


def _keyed(root: Root, stage: StageRow) -> dict[str, str] | None:
    """What decides a result and is not in its command. Variables are as the config wrote them, so hold no secret."""
    receipt = read_verdict(root, ResultId(stage["stage"], stage["key"] or "", stage["generation"] or 1))
    if not isinstance(receipt, Receipt):
        return None
    identity = receipt.identity
    values: Json = {name: identity[name] for name in ("env", "version", "services") if name in identity}
    values |= {f"content of {path}": str(digest)[:12] for path, digest in identity.get("contents", {}).items()}
    return {name: written(value) for name, value in flattened(values).items()}
