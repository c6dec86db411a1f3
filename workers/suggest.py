"""Look at a data file, and print JSON with a `sweep` file that suits it and `notes` on what was guessed."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from workers.stage.command import main
from workers.stage.settings import Options
from workers.suggestion.sizes import sizes_for
from workers.suggestion.sweep_file import notes_on, sweep_text
from workers.suggestion.task import guess_task


class Settings(Options):
    data: Path
    """A file of rows or text, or a folder of them."""
    gpu: bool = False
    """The sweep will have a GPU."""


def run(settings: Settings) -> None:
    with redirect_stdout(sys.stderr):  # A reader may say which encoding it found.
        task = guess_task(settings.data)
    sizes = sizes_for(task, has_gpu=settings.gpu)
    notes = list(notes_on(task, sizes, has_gpu=settings.gpu))
    print(json.dumps({"sweep": sweep_text(task, sizes, has_gpu=settings.gpu), "notes": notes}))


if __name__ == "__main__":
    main(Settings, run, __doc__)
