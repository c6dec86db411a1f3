"""Serve the stand-ins for the router's workers on loopback, until Ctrl-C."""

import signal
from contextlib import ExitStack, suppress
from typing import Annotated

from pydantic import Field

from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.settings import Options


class Settings(Options):
    port: Annotated[int, Field(ge=0, le=65533)] = 8411
    """The first of three ports in a row. 0 takes any free ones."""


def run(settings: Settings) -> None:
    from workers.envs.router.stand_ins import serving

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            workers = stack.enter_context(serving(settings.port))
        except OSError as error:
            raise StageError(f"cannot listen from port {settings.port} on: {error.strerror}. Try --port 0.") from None
        lines = [f"    {name}: {worker.model_dump_json(exclude_defaults=True)}" for name, worker in workers.items()]
        print("# Stand-ins: programs, not models, with made-up prices. They know only task=quiz. For a sweep file:")
        print("router:\n  stand_ins: false\n  workers:", *lines, sep="\n", flush=True)
        signal.pause()


if __name__ == "__main__":
    main(Settings, run, __doc__)
