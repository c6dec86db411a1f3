"""Get a model and fix its revision, so that every later stage loads the same weights."""

import re
import shutil
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import model_validator

from workers.models import weights
from workers.models.artifact import Artifact, Base
from workers.models.init import FETCHED_ADAPTER, is_hub_id, local_init
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, replacing_folder, write_result
from workers.stage.settings import ADDED, Options


class Settings(Options):
    id: str
    """A Hub id, or a local folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    miniature: Literal["llama", "qwen2", "qwen3", "qwen3_5", "gemma3_text"] | None = None
    """Build a tiny random model of this architecture in place of the real one, offline."""
    as_init: Annotated[bool, ADDED] = False
    """The id is a training stage's init. It may also be a stage's folder, or an adapter on the Hub: its base is got."""
    output_dir: Path

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not self.id.strip():
            raise ValueError("model.id is empty: give a Hub id or a local folder")
        return self


def run(settings: Settings) -> None:
    if not settings.as_init:
        _fetch(settings, {})
        return
    about: JsonObject = {"init": settings.id}
    if not is_hub_id(settings.id):
        init = local_init(settings.id)
        base = Base(str(init.full)) if init.full else init.model.base
        # What a rehearsal has made needs no stand-in, and is no real model outside one.
        is_miniature = init.model.base.miniature
        miniature = None if is_miniature and init.full else settings.miniature
        update = {"id": base.id, "revision": base.revision, "miniature": miniature}
        _fetch(settings.model_copy(update=update), about, copies_miniature=is_miniature)
    elif not settings.miniature and (adapter := weights.fetch_adapter(settings.id)):
        with replacing_folder(settings.output_dir / FETCHED_ADAPTER) as partial:
            for path in adapter.glob("adapter_*"):
                shutil.copyfile(path, partial / path.name)
        base = local_init(str(settings.output_dir / FETCHED_ADAPTER)).model.base
        if "/" not in base.id or not re.fullmatch(weights.HUB_ID, base.id):
            raise StageError(
                f"the base of the adapter {settings.id}, {base.id}, is not on the Hub. "
                "Download the adapter, give its folder as the init, and name its base in model.id."
            )
        update = {"id": base.id, "revision": base.revision}
        _fetch(settings.model_copy(update=update), about | {"adapter_revision": adapter.name})
    else:
        _fetch(settings, about)


def _fetch(settings: Settings, about: JsonObject, *, copies_miniature: bool = False) -> None:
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
        source, files = "miniature" if copies_miniature else "folder", weights.copy_model(local, target)
        print(f"Took the model in {local}")
    elif re.fullmatch(weights.HUB_ID, settings.id):
        revision, files = weights.fetch_from_hub(settings.id, settings.revision)
        source = "hub"
        print(f"Fetched {settings.id} at {revision}")
    else:
        raise StageError(f"model.id {settings.id!r} is neither a folder nor a Hub id. {weights.ALTERNATIVES}")
    Artifact(Base(settings.id, revision, source == "miniature")).write(settings.output_dir)
    folder = weights.download(settings.id, revision, files) if revision else target
    result = {"model": settings.id, "source": source, "revision": revision, "files": files, **about}
    write_result(settings.output_dir, result | {"parameters": weights.parameter_count(folder, files)})


if __name__ == "__main__":
    main(Settings, run, __doc__)
