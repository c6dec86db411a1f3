"""Show SFT's rows as the model gets them, with the tokens that carry loss in colour."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from workers.chat.display import BRACKETS, bracketed, printable, spans
from workers.data.problem import read_split
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import result_if_any
from workers.stage.settings import Options

_ROWS_SHOWN = 3


class Settings(Options):
    model: str
    """A Hub id, a model's or an adapter's folder, a stage's folder or a sweep's best/."""
    corpus: Path
    """The folder of the corpus stage."""
    rows: PositiveInt | None = None
    """How many rows to show. Unset, 3, or all with --json."""
    json_: bool = False
    """Print a line of JSON for each sample, with `text` and `trained`."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Passed to the chat template. Unset, those with which the model was trained, where it records them."""
    max_length: PositiveInt | None = None
    """The most tokens in a row. Unset, that of the stage that --model names, or 2048."""


def run(settings: Settings) -> None:
    from rich.console import Console
    from rich.text import Text

    from workers.inference.recorded import recorded_prompting
    from workers.models.lookup import tokenizer_folder
    from workers.models.tokenizer import load_renderer

    problems = [problem for problem in read_split(settings.corpus, "sft") if problem.demonstration]
    if not problems:
        raise StageError(f"the corpus in {settings.corpus} has no demonstrations, so SFT has no rows.")
    folder = Path(settings.model).expanduser()
    recipe = result_if_any(folder).get("recipe") or {}
    if (kwargs := settings.chat_template_kwargs) is None:
        prompting = None if recipe else recorded_prompting(folder)
        kwargs = prompting.chat_template_kwargs if prompting else recipe.get("chat_template_kwargs")
    max_length = settings.max_length or recipe.get("max_length") or 2048
    with redirect_stdout(sys.stderr):
        renderer = load_renderer(tokenizer_folder(settings.model), kwargs)

    console, shown = Console(), problems[: settings.rows or (None if settings.json_ else _ROWS_SHOWN)]
    for number, problem in enumerate(shown, 1):
        samples = renderer.samples_of(problem, max_length)
        too_long = any(len(sample.tokens) > max_length for sample in samples)
        for sample in samples:
            pieces = spans(sample, renderer.tokenizer)
            if settings.json_:
                texts = {
                    "text": "".join(text for text, _ in pieces),
                    "trained": "".join(t for t, loss in pieces if loss),
                }
                print(json.dumps({"id": problem.id, **texts, "tokens": len(sample.tokens), "too_long": too_long}))
                continue
            marks = "in green" if console.color_system and not console.no_color else f"in {BRACKETS}"
            about = f"Row {number}: {len(sample.tokens)} tokens, of which the {len(sample.targets)} {marks} carry loss"
            console.rule(Text(about + f". Left out: longer than {max_length}" * too_long), align="left")
            coloured = Text.assemble(*((printable(text), "bold green" if loss else "dim") for text, loss in pieces))
            console.print(coloured if marks == "in green" else Text(bracketed(pieces)), soft_wrap=True)
    for note in renderer.counted_notes(len(shown)):
        print(f"Note: {note}", file=sys.stderr)


if __name__ == "__main__":
    main(Settings, run, __doc__)
