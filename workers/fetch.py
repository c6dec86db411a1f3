"""Get a model and fix its revision, so that every later stage loads the same weights."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from workers.models import weights
from workers.models.artifact import Artifact, Base
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import write_result
from workers.stage.settings import Options


class Settings(Options):
    id: str
    """A Hub id, or a local folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    miniature: Literal["llama", "qwen2", "qwen3", "qwen3_5"] | None = None
    """Build a tiny random model of this architecture in place of the real one, offline."""
    output_dir: Path

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not self.id.strip():
            raise ValueError("model.id is empty: give a Hub id or a local folder")
        return self


def run(settings: Settings) -> None:
    target = settings.output_dir / "model"
    local = Path(settings.id).expanduser()
    revision = None
    if settings.miniature:
        from workers.models.miniature import build_miniature

        # vLLM's attention kernels take no narrower heads.
        build_miniature(settings.miniature, target, head_dim=32, num_attention_heads=2)
        source, files = "miniature", weights.files_in(target, settings.id)
        print(f"Built a miniature random-weight {settings.miniature} model in place of {settings.id}")
    elif local.is_dir():
        source, files = "folder", weights.copy_model(local, target)
        print(f"Took the model in {local}")
    elif re.fullmatch(r"\w([\w.-]*\w)?(/\w([\w.-]*\w)?)?", settings.id):
        revision, files = weights.fetch_from_hub(settings.id, settings.revision)
        source = "hub"
        print(f"Fetched {settings.id} at {revision}")
    else:
        raise StageError(f"model.id {settings.id!r} is neither a folder nor a Hub id. {weights.ALTERNATIVES}")
    Artifact(Base(settings.id, revision, bool(settings.miniature))).write(settings.output_dir)
    folder = weights.download(settings.id, revision, files) if revision else target
    result = {"model": settings.id, "source": source, "revision": revision, "files": files}
    write_result(settings.output_dir, result | {"parameters": weights.parameter_count(folder, files)})


if __name__ == "__main__":
    main(Settings, run, __doc__)
