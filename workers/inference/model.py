"""Turns what a user calls a model into weights to load and a way to prompt them. It imports no torch."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workers import fetch
from workers.inference.prompting import PROMPTING, Prompting, read_prompting
from workers.inference.recorded import recorded_prompting
from workers.inference.settings import InferenceSettings
from workers.models import weights
from workers.models.artifact import Artifact, Base, find_base, find_trained
from workers.models.init import Init, is_hub_id, local_init
from workers.models.tuning import QUANTIZATION_FILE
from workers.stage.errors import StageError
from workers.stage.files import result_if_any

_OVERRIDES = ("system", "chat_template_kwargs", "max_tokens", "max_length", "gpu_dtype")


@dataclass(frozen=True)
class FoundModel:
    folder: Path
    """Of a whole model, or of the fetch stage that has one."""
    adapter: Artifact | None
    prompting: Prompting
    """With the user's flags applied."""

    def identity(self) -> list[object]:
        """All of its files that decide a reply, wherever they lie."""
        base = find_base(self.folder)
        folders = [base.folder, *([self.adapter.folder] if self.adapter else [])]
        small = sorted(path for folder in folders for path in folder.iterdir() if path.suffix in (".json", ".jinja"))
        digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in small]
        return [base.revision, base.fingerprint, self.adapter and self.adapter.digest, digests]


def find_model(settings: InferenceSettings, scratch: Path) -> FoundModel:
    """`scratch` must last for as long as the model is used."""
    if is_hub_id(settings.model):
        local = _from_hub(settings.model, scratch)
        recorded = read_prompting(local)
    else:
        local = Path(settings.model).expanduser()
        recorded = recorded_prompting(local)
    init = local_init(str(local))
    prompting = _with_flags(recorded or _assumed(init), settings)
    for note in _notes(settings, prompting, init, is_recorded=bool(recorded)):
        print(f"Note: {note}", flush=True)
    if settings.base and not init.adapter:
        raise StageError(f"{settings.model} is a whole model, and --base is for an adapter. Leave it out.")
    if not init.adapter:
        return FoundModel(init.full or local, None, prompting)
    try:
        base = _given_base(settings.base, init, scratch) if settings.base else _own_base(init, prompting, scratch)
    except StageError as error:
        if settings.base or not (local / "model/config.json").is_file():
            raise
        print(f"Note: using the merged model, whose replies rounding may change, as {error}", flush=True)
        return FoundModel(local / "model", None, prompting)
    return FoundModel(base, find_trained(init.adapter), prompting)


def _from_hub(model_id: str, scratch: Path) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    snapshot = weights.fetch_adapter(model_id) or find_base(_fetched(Base(model_id), scratch)).folder
    for name in (PROMPTING, QUANTIZATION_FILE):
        with suppress(EntryNotFoundError):
            hf_hub_download(model_id, name, revision=snapshot.name)
    return snapshot


def _fetched(base: Base, scratch: Path) -> Path:
    fetch.run(fetch.Settings(id=base.id, revision=base.revision, output_dir=scratch / "fetch"))
    return scratch / "fetch"


def _given_base(name: str, init: Init, scratch: Path) -> Path:
    own = init.model.base
    if is_hub_id(name):
        return _fetched(Base(name, own.revision if name == own.id else None), scratch)
    folder = Path(name).expanduser()
    if (found := find_base(folder).fingerprint) and own.fingerprint not in (None, found):
        raise StageError(f"{name} has other weights than {own.id}, on which the adapter was trained.")
    return folder


def _own_base(init: Init, prompting: Prompting, scratch: Path) -> Path:
    base = init.model.base
    if base.revision and not base.miniature:
        return _fetched(base, scratch)
    # A folder may have changed since, and a rehearsal's miniature has the real model's id. The root has its own copy.
    roots = init.model.folder.resolve().parents[:6]
    copies = [Path(prompting.base_folder)] if prompting.base_folder else []
    copies += [folder for root in roots for folder in sorted(root.glob("stages/fetch-*")) if base.fingerprint]
    for folder in copies:
        if result_if_any(folder).get("source") in ("folder", "miniature") and _has_weights_of(base, folder):
            return folder
    named = Path(base.id).expanduser()
    if not base.miniature and (named / "config.json").is_file() and _has_weights_of(base, named):
        return named
    # A folder's name, such as models/base, may also be a stranger's model on the Hub.
    if not (base.miniature or base.fingerprint) and "/" in base.id and re.fullmatch(weights.HUB_ID, base.id):
        return _fetched(base, scratch)
    what = f"a rehearsal's miniature of {base.id}" if base.miniature else base.id
    raise StageError(f"the adapter's base model, {what}, cannot be found as it was. Name it with --base.")


def _has_weights_of(base: Base, folder: Path) -> bool:
    return (found := find_base(folder).fingerprint) is not None and base.fingerprint in (None, found)


def _assumed(init: Init) -> Prompting:
    """For a model with no record of its prompting: the settings in its training stage's result, or the defaults."""
    recipe = result_if_any(init.stage or Path()).get("recipe") or {}
    known = {name: recipe[name] for name in _OVERRIDES if recipe.get(name) is not None}
    return Prompting(**known)


def _with_flags(prompting: Prompting, settings: InferenceSettings) -> Prompting:
    given = {name: value for name in _OVERRIDES if (value := getattr(settings, name)) is not None}
    return prompting.model_copy(update=given | ({"prompts": [settings.prompt]} if settings.prompt else {}))


def _notes(settings: InferenceSettings, prompting: Prompting, init: Init, *, is_recorded: bool) -> Iterator[str]:
    if init.model.base.miniature:
        yield "this is a rehearsal's miniature, with random weights. For a real model, launch without budget=rehearsal"
    if not is_recorded:
        assumed = {
            "--prompt": (settings.prompt, "the prompt is in no template"),
            "--system": (settings.system, "there is no system message"),
            "--chat-template-kwargs": (
                settings.chat_template_kwargs,
                f"the chat template gets {json.dumps(prompting.chat_template_kwargs or {})}",
            ),
        }
        if left := [f"{what} ({flag})" for flag, (given, what) in assumed.items() if given is None]:
            card = init.stage and (init.stage / "trial.json").is_file() and (init.stage / "README.md").is_file()
            see = ". Its README.md shows what training used, under Use" if card else ""
            yield f"{settings.model} has no record of how it was prompted. Assuming that {', '.join(left)}{see}"
    if prompting.is_scrubbed:
        yield "the upload took a secret, an address or a path out of training's prompt. See --system and --prompt"
    if prompting.has_environment:
        yield "the model was trained in an environment, which is not played here: it gives only its first reply"
    elif prompting.is_agent and not settings.tools:
        code = " ".join(prompting.tool_code or ["FILE.py:NAME"])
        yield f"the model is offered its tools, but its calls are not run. To run them, add --tools {code}"
