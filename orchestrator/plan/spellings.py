"""How numbers and booleans were typed, since YAML and Hydra's grammar read 0100, 3.10 and no as 64, 3.1 and false."""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

import yaml

Doubt = Literal["none", "padded", "boolean", "decimal", "number"]
"""Why a value may have been meant as text. `padded` is 0.50, which nearly always is a number, and `decimal` is 3.10."""

NAME = ""
"""In place of a key, for a spelling that is itself a name in a mapping."""

_PLAIN = re.compile(
    r"-?((0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)(\.(0|\d*[1-9])?)?|\.\d*[1-9]|\.?inf)|\.?nan|true|false|null|~"
    r"|-?(\d*\.\d*e[-+]?|\d+e[-+]|[1-9]\d?e)\d{1,2}|-?[\d.]+e-\d+",
    re.IGNORECASE,
)
_NAMES_A_VERSION = re.compile(r"(version|revision|release|tag|ckpt|checkpoint)s?(\.\d+)?$")
_COMMAND_WORD = re.compile(r"(stages|services)\.[^.]+\.cmd(\.\d+)+")
_ASSIGNMENT = re.compile(
    r"(?:sweep\.params(?:\.\d+)?|hydra\.sweeper\.params|sweep\.without_gpus|sweep\.cases\.\d+\.set)\.\+*"
)


@dataclass(frozen=True)
class Spelling:
    key: str
    typed: str
    value: Any
    place: str
    quoted: str
    """What to write to keep the text."""
    is_spelt_twice: bool = False
    """Its axis has the same value in another spelling."""

    @property
    def is_command_word(self) -> bool:
        return _COMMAND_WORD.fullmatch(self.key) is not None

    @property
    def doubt(self) -> Doubt:
        if isinstance(self.value, bool) or self.value is None:
            return "none" if _PLAIN.fullmatch(self.typed) else "boolean"
        if re.fullmatch(r"-?\d*\.\d+0", self.typed):
            is_usual = abs(self.value) < 1 or not self.value % 1
            return (
                "padded"
                if is_usual and not self.is_spelt_twice and not _NAMES_A_VERSION.search(self.key)
                else "decimal"
            )
        with contextlib.suppress(ArithmeticError):
            if self.value == self.value and Decimal(self.typed) != Decimal(repr(self.value)):
                return "number"
        return "none" if _PLAIN.fullmatch(self.typed) else "number"

    def is_of(self, value: Any) -> bool:
        return repr(value) == repr(self.value)

    def advice(self) -> str:
        value = json.dumps(self.value)
        return (
            f"{self.place}: {self.typed} is read as {value}. For the text, quote it: {self.quoted}. "
            f"If you mean {value}, write that."
        )


def spellings_in_file(text: str, config: Any, where: str) -> list[Spelling]:
    """`config` is what the text was read as. A value of an axis or a case has the key that it sets."""
    found: list[Spelling] = []
    loader = yaml.SafeLoader(text)

    def walk(node: yaml.Node, value: Any, path: str, key: str) -> None:
        place = f"{where}, line {node.start_mark.line + 1}: {path}"
        if isinstance(node, yaml.MappingNode) and isinstance(value, dict):
            loader.flatten_mapping(node)
            by_name = {str(name): item for name, item in value.items()}
            for name, (name_node, item) in {str(pair[0].value): pair for pair in node.value}.items():
                if name in by_name:
                    walk(item, by_name[name], f"{path}.{name}".lstrip("."), f"{key}.{name}".lstrip("."))
                elif not _PLAIN.fullmatch(name):
                    line, read_as = name_node.start_mark.line + 1, yaml.safe_load(name)
                    found.append(Spelling(NAME, name, read_as, f"{where}, line {line}", f'"{name}"'))
        elif isinstance(node, yaml.SequenceNode) and isinstance(value, list):
            is_axis = path == key and re.match(r"(sweep|hydra\.sweeper)\.params\.(?!\d+\.)", path)
            start = len(found)
            for number, (item, own) in enumerate(zip(node.value, value, strict=False)):
                walk(item, own, f"{path}.{number}", key if is_axis else f"{key}.{number}")
            if is_axis:
                found[start:] = _marking_other_spellings(found[start:])
        elif isinstance(node, yaml.ScalarNode) and node.value and isinstance(value, int | float | None):
            sets = key[assignment.end() :] if (assignment := _ASSIGNMENT.match(key)) else key
            found.append(Spelling(sets, node.value, value, place, f'"{node.value}"'))

    if root := loader.get_single_node():
        walk(root, config, "", "")
    return _notable(found)


def spellings_in_override(text: str, values: Iterable[tuple[str, Any]], source: str) -> tuple[Spelling, ...]:
    """`values` are the leaves of what Hydra read, each of which is matched with the first word that means it."""
    key, _, right = text.partition("=")
    words = re.split(r"[\s,:=\[\]{}()]+", re.sub(r"'[^']*'|\"[^\"]*\"", "", right))
    found = []
    for place, value in values:
        if not isinstance(value, str) and (typed := next((w for w in words if _means(w, value)), None)):
            words.remove(typed)
            kept = re.sub(rf"(?<![\w.'+-]){re.escape(typed)}(?![\w.'])", f"'{typed}'", right)
            found.append(Spelling(place, typed, value, source, f'"{key}={kept}"' if source == text else f'"{kept}"'))
    return tuple(_notable(_marking_other_spellings(found)))


def _means(word: str, value: Any) -> bool:
    if isinstance(value, bool) or value is None:
        return word.lower() == json.dumps(value)
    try:
        return isinstance(value, int | float) and repr(type(value)(word)) == repr(value)
    except ValueError:
        return False


def _marking_other_spellings(axis: list[Spelling]) -> list[Spelling]:
    typed: dict[tuple[str, str], set[str]] = {}
    for spelling in axis:
        typed.setdefault((spelling.key, repr(spelling.value)), set()).add(spelling.typed)
    return [replace(s, is_spelt_twice=len(typed[s.key, repr(s.value)]) > 1) for s in axis]


def _notable(spellings: list[Spelling]) -> list[Spelling]:
    return [
        s
        for s in spellings
        if s.doubt != "none" or ("cmd." in s.key and (s.value is None or s.typed != json.dumps(s.value)))
    ]
