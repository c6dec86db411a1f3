"""Where a task's rows come from, and which of their columns mean what."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from workers.data.generators import GeneratorName, Role
from workers.stage.settings import ADDED, Options

KINDS = ("path", "hub", "generator", "reasoning_gym", "seeds", "verifiers")
MOST_SEEDS = 1_000_000
_RESERVED_SPLITS = ("train", "sft", "rl", "validation", "test", "metrics")


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding. Examples: utf-8, cp1252, shift_jis") from None
    return name


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _free_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or name in _RESERVED_SPLITS:
        raise ValueError(f"{name!r} cannot name a split. Use lower-case letters, digits, _ and -, and no built-in name")
    return name


Pattern = Annotated[str, AfterValidator(_compiles)]
SplitName = Annotated[str, AfterValidator(_free_name)]
_Values = Annotated[list[str | bool | int | float], BeforeValidator(_as_list)]


class Columns(Options):
    """Each is a column's name or a template over columns. With none, the format is recognised from the columns."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt: str | None = None
    """The column, or a template such as 'Translate {text}', that makes the user's message."""
    answer: str | None = None
    """The column or template that a reward compares replies with."""
    demonstration: str | None = None
    """The column or template that SFT imitates, if not the answer."""
    answer_pattern: Pattern | None = None
    """A regular expression whose first group cuts the answer out of a worked solution."""
    demonstration_remove: Pattern | None = None
    """A regular expression whose matches are removed from the replies that SFT imitates."""

    def specs(self) -> list[str]:
        return [spec for spec in (self.prompt, self.answer, self.demonstration) if spec is not None]


class Source(Columns):
    """Of one of the `KINDS`. Its column settings win over the task's."""

    path: str | None = None
    hub: str | None = None
    generator: GeneratorName | None = None
    reasoning_gym: str | None = None
    seeds: Annotated[int | None, Field(gt=0, le=MOST_SEEDS), ADDED] = None
    """How many problems to make for an OpenEnv server."""
    verifiers: Annotated[dict[str, Any] | None, ADDED] = None
    """The tasks of a verifiers environment. The source is written as `task.environment` is, and gathered here."""
    weight: PositiveFloat | None = None
    rows: PositiveInt | None = None
    """How many rows to generate, or to read from the start."""
    where: Annotated[dict[str, _Values] | None, ADDED] = None
    """Keep the rows whose columns have these values, or one of them."""
    split: str | None = None
    config: str | None = None
    revision: str | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    sheet: Annotated[str | None, ADDED] = None
    text_column: Annotated[str | None, ADDED] = None
    """The column or template that is plain text, for continued pretraining."""
    label_column: Annotated[Literal[False] | str | None, ADDED] = None
    """The column that says whether the row's reply is good. False if none does."""
    tool_markup: Annotated[Literal["parse", "keep"] | None, ADDED] = None
    """With keep, tools and calls that a chat writes into its text stay text, for a template that knows no tools."""
    max_characters: Annotated[PositiveInt | None, ADDED] = None
    """The longest row that is cut from a document."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The settings of a reasoning-gym task."""
    reset: Annotated[dict[str, Any] | None, ADDED] = None
    """What OpenEnv's reset gets beside each seed."""

    @model_validator(mode="before")
    @classmethod
    def _text_is_a_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="before")
    @classmethod
    def _gathers_an_environment(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(value.get("verifiers"), str)):
            return value
        own = {name: value[name] for name in ("weight", "rows") if name in value}
        return own | {"verifiers": {name: item for name, item in value.items() if name not in own}}

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"a source has exactly one of {', '.join(KINDS)}; this has {', '.join(kinds) or 'none'}")
        owners = {
            "split": ("hub", "generator", "seeds"),
            "config": ("hub",),
            "revision": ("hub",),
            "encoding": ("path",),
            "delimiter": ("path",),
            "sheet": ("path",),
            "max_characters": ("path",),
            "where": ("path", "hub"),
            "text_column": ("path", "hub"),
            "label_column": ("path", "hub"),
            "tool_markup": ("path", "hub"),
            "args": ("reasoning_gym",),
            "reset": ("seeds",),
        }
        for setting, allowed in owners.items():
            if getattr(self, setting) and kinds[0] not in allowed:
                raise ValueError(f"{setting} belongs to a {' or '.join(allowed)} source, not to a {kinds[0]} source")
        if self.text_column and (self.specs() or self.label_column):
            raise ValueError("a source with text_column is plain text, and has no prompt, answer, reply or label")
        if self.seeds and (self.specs() or "seed" in (self.reset or ())):
            raise ValueError("a seeds source chooses each seed itself, and has no prompt, answer or demonstration")
        if (self.generator or self.seeds) and self.split not in (None, "train", "validation", "test"):
            raise ValueError(f"a generator's split is train, validation or test, not {self.split!r}")
        return self

    @property
    def label(self) -> str:
        if self.verifiers:
            return f"verifiers {self.verifiers.get('verifiers')}"
        return self.path or next(f"{kind} {getattr(self, kind)}" for kind in KINDS if getattr(self, kind))

    def columns_over(self, task: Columns) -> Columns:
        own = {name: getattr(self, name) for name in Columns.model_fields}
        return Columns(**{name: getattr(task, name) if value is None else value for name, value in own.items()})

    def role_in(self, split: str) -> Role:
        """Which of a generator's or a data set's splits serves `split`. Named splits are held out, like the test."""
        wanted = self.split or split
        return "train" if wanted == "train" else "validation" if wanted == "validation" else "test"


Sources = Annotated[list[Source], BeforeValidator(_as_list)]
