"""Labels that say whether a row's reply is good, as in KTO's data. A column called `label` may also hold a class."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from workers.data.cells import Cells, is_empty, required, truth_of
from workers.data.records import UnusableRow, plain_name
from workers.data.replies import REPLY_COLUMNS
from workers.data.settings import Columns
from workers.stage.files import JsonObject

LABEL_COLUMNS = ("kto_tag", "label", "thumbs_up", "chosen")
# These may as well judge a reply in another column.
PERHAPS_LABELS = ("is_correct", "correct", "is_good", "desirable", "is_desirable", "accepted", "approved", "passed")
_WORDS = {
    **dict.fromkeys(("yes", "good", "desirable", "chosen", "accepted", "correct", "up", "thumbs_up"), True),
    **dict.fromkeys(("no", "bad", "undesirable", "rejected", "incorrect", "wrong", "down", "thumbs_down", "-1"), False),
}
# These do not make a column a label, but are read in one that is.
_MARKS = {**dict.fromkeys(("y", "👍", "wahr", "vrai"), True), **dict.fromkeys(("n", "👎", "falsch", "faux"), False)}


def are_verdicts(labelled: Sequence[tuple[Any, str]]) -> bool:
    """Whether a source's labels, each with its reply, judge the replies."""
    labelled = [(label, reply) for label, reply in labelled if not is_empty(label)]
    if any(_is_plainly_a_verdict(label, reply) for label, reply in labelled):
        return True
    classes = {(_verdict_of(label), reply) for label, reply in labelled}
    if len(classes) <= 2 and all(re.fullmatch(r"\w+([ -]\w+)?|(?i:yes|no|true|false)\.", r) for _, r in classes):
        return False  # Such as 1 beside every 'spam', and 0 beside every 'not spam'.
    return all(verdict is not None for verdict, _ in classes)


def read_verdict(
    cells: Cells, columns: Columns, reply: str, spec: str | Literal[False] | None, verdicts: bool
) -> bool | None:
    """What the row's label says of its reply, if anything. `verdicts` is what the source's first labels showed."""
    if not (spec := _label_column(cells, columns, reply, verdicts) if spec is None else spec):
        return None
    cells.taken["label"] = spec
    label = required(cells.value(spec, "label_column"), "empty_label")
    if (verdict := _MARKS.get(str(label).strip().casefold(), _verdict_of(label))) is None:
        raise UnusableRow(
            "bad_label",
            f"{spec} is {label[:60]!r}, which is neither true nor false. If the column does not say which replies "
            "are good, give the source 'label_column: false'",
        )
    return verdict


def unread_preferences(sources: Iterable[JsonObject]) -> Iterator[str]:
    """From `bootstrap`'s summaries. Where such a column is left unused, bad replies pass for good ones."""
    for source in sources:
        for column in source.get("unused_columns", ()):
            found = f"The column {column} of {source['source']} was not read"
            if plain_name(column) == "rejected":
                yield f"{found}, so its rows are no pairs. Leave task.answer unset, or name another column than chosen."
            elif plain_name(column) in (*LABEL_COLUMNS, *PERHAPS_LABELS):
                yield (
                    f"{found}, so all its replies count as good. If it says which are, give the source "
                    f"'label_column: {column}'."
                )


def _label_column(cells: Cells, columns: Columns, reply: str, verdicts: bool) -> str | None:
    if (column := cells.find(*LABEL_COLUMNS)) is None or column in cells.used:
        if (other := cells.find(*PERHAPS_LABELS)) in cells.unused() and truth_of(cells.peek(other)) is False:
            cells.notes.add(
                f"have a false {other}, and are imitated. "
                f"If it marks bad replies, give the source 'label_column: {other}'"
            )
        return None
    label = cells.row[column]
    # Where the user names an answer such as `category`, the row is no judged reply.
    is_reply = columns.demonstration or plain_name(columns.answer or "reply") in (*REPLY_COLUMNS, "reply")
    if plain_name(column) == "kto_tag" or (is_reply and (verdicts or _is_plainly_a_verdict(label, reply))):
        return column
    if _verdict_of(label) is False and (is_reply or isinstance(label, bool)):
        cells.notes.add(
            f"have a {column} that is taken for a class, and are imitated. "
            f"If it marks bad replies, give the source 'label_column: {column}'"
        )
    return None


def _is_plainly_a_verdict(label: Any, reply: str) -> bool:
    """True or false, and not merely what the reply says."""
    said = reply.rstrip(".").casefold()
    is_boolean = str(label).strip().casefold() in ("true", "false")
    return is_boolean and truth_of(label) != truth_of({"yes": 1, "no": 0}.get(said, said))


def _verdict_of(label: Any) -> bool | None:
    return _WORDS.get(str(label).strip().casefold(), truth_of(label))
