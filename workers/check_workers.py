"""Ask each of the router's workers for one word, so that a missing or wrong key shows before any work is done."""

from pathlib import Path

from workers.api.account import open_account
from workers.api.settings import ApiOptions
from workers.command import Options, main
from workers.errors import StageError
from workers.files import write_result
from workers.router.settings import Team


class Settings(Options):
    router: Team
    """The workers, as JSON."""
    api: ApiOptions | None = None
    """How workers are called, as JSON."""
    output_dir: Path


def run(settings: Settings) -> None:
    with open_account(settings.output_dir, settings.api) as account:
        for tag, client in account.clients(settings.router.endpoints).items():
            worker = client.worker
            if error := client.ask([{"role": "user", "content": "Reply with one word: ready"}]).error:
                raise StageError(f"{tag} ({worker.base_url}) does not answer: {error}. Check it, and run this again.")
            print(f"{tag} answers: {worker.model} at {worker.provider}", flush=True)
        write_result(settings.output_dir, account.figures())


if __name__ == "__main__":
    main(Settings, run, __doc__)
