"""Ask each of the router's workers for one word, so that a missing or wrong key shows before any work is done."""

from pathlib import Path
from typing import Annotated

from workers.envs.router.account import open_account
from workers.envs.router.settings import ApiOptions, WorkerPool
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import write_result
from workers.stage.settings import UNKEYED, Options


class Settings(Options):
    router: WorkerPool
    """The workers, as JSON."""
    api: Annotated[ApiOptions | None, UNKEYED] = None
    """How workers are called, as JSON."""
    output_dir: Path


def run(settings: Settings) -> None:
    with open_account(settings.output_dir, settings.api) as account:
        for tag, client in account.clients(settings.router.endpoints).items():
            worker = client.worker
            if error := client.ask([{"role": "user", "content": "Reply with one word: ready"}]).why:
                raise StageError(
                    f"{tag} ({worker.base_url}) does not answer: {error.rstrip('.')}. Check it, and run this again."
                )
            print(f"{tag} answers: {worker.model} at {worker.provider}", flush=True)
        write_result(settings.output_dir, account.result())


if __name__ == "__main__":
    main(Settings, run, __doc__)
