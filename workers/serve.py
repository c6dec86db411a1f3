"""Serve a base model with vLLM to all the stages that sample from it, each under its own adapter."""

from workers.sampling.service.settings import ServiceSettings
from workers.stage.command import main


class Settings(ServiceSettings):
    pass


def run(settings: Settings) -> None:
    from workers.sampling.service.launch import serve

    serve(settings)


if __name__ == "__main__":
    main(Settings, run, __doc__)
