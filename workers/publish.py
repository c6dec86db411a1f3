"""Promote a sweep's best trial to a stable path, and upload it to the Hugging Face Hub if a repository is named."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from workers.models.artifact import find_trained
from workers.publishing.standings import GATES, Gate, Standings, read_standings
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import FORMAT_VERSION, replacing_folder, write_json, write_result
from workers.stage.settings import ADDED, Options

# Takes the place of an earlier upload's card, which describes other weights.
_NO_CARD = b"---\nlibrary_name: peft\n---\n\nA LoRA adapter, uploaded without a model card. See `trial.json`.\n"


class Settings(Options):
    trials: Path
    """The orchestrator's file of trials."""
    adapter: Path
    """The folder of the best trial's rl or sft stage."""
    merged: Path | None = None
    """The folder of its merge stage."""
    card: Path | None = None
    """The folder of the report stage."""
    manifest: Path
    """The sweep's status.json."""
    target: Path
    """The stable path. What it holds is replaced."""
    output_dir: Path
    repo_id: str | None = None
    """The Hub repository, such as me/my-adapter."""
    upload: bool = True
    """False keeps everything local, although a repository is named."""
    private: bool = True
    """Create the repository as private, and refuse one that is public."""
    require: Annotated[list[Gate], ADDED] = Field(default_factory=list)
    """Upload nothing unless the best trial passed these gates."""

    @field_validator("repo_id")
    @classmethod
    def _is_a_hub_id(cls, repo_id: str | None) -> str | None:
        well_formed = re.fullmatch(r"(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", repo_id or "", re.ASCII)
        if repo_id is not None and (not well_formed or re.search(r"--|\.\.|\.git$", repo_id)):
            raise ValueError(f"{repo_id!r} is not a Hub id such as me/my-adapter")
        return repo_id


def run(settings: Settings) -> None:
    standings = read_standings(settings.trials)
    compared = standings.result("compare")
    about = {"sweep": standings.sweep, "trial": standings.best["id"], "params": standings.best["params"]}
    about |= {"metric": standings.metric, "value": standings.best["metric"]}
    _promote(settings, about | {"gates": {gate: compared.get(gate) for gate in GATES}})
    print(f"Promoted {about['trial']} to {settings.target}", flush=True)
    for failure in compared.get("failures", []):
        print(f"Warning: it failed a gate: {failure}", flush=True)

    result: dict[str, Any] = {"trial": about["trial"], "uploaded": False}
    if settings.repo_id and settings.upload and (unmet := _unmet(settings.require, standings)):
        result["alerts"] = [
            f"Nothing was uploaded to {settings.repo_id}: for the best trial, {about['trial']}, {' and '.join(unmet)}. "
            "To upload it all the same, launch the sweep again with publish.require=null"
        ]
        print(*result["alerts"])
    elif settings.repo_id and settings.upload:
        from workers.publishing.upload import upload

        message = f"Trial {about['trial']} of the sweep {standings.sweep}"
        result |= upload(settings.repo_id, _files_to_upload(settings), message, private=settings.private)
        result["uploaded"] = True
        print(f"Uploaded: {result['url']}")
    elif settings.repo_id:
        print(f"Nothing was uploaded to {settings.repo_id}: publish.upload is false, as it is in a rehearsal")
    write_result(settings.output_dir, result)


def _unmet(required: list[Gate], standings: Standings) -> list[str]:
    """A gate is waived only where no run could measure it: on random weights, or with no replies to judge."""
    if standings.result("fetch").get("source") == "miniature":
        return []
    compared, unmet = standings.result("compare"), []
    for gate in dict.fromkeys(required):
        if compared.get(gate) is False:
            unmet.append(f"the gate {gate} failed")
        elif compared.get(gate) is None and (gate, compared.get("measure")) != ("anti_hacking_passed", "loss"):
            needs = "baselines, evaluate and compare" if gate == "improved" else "evaluate and compare"
            unmet.append(f"the gate {gate} was not measured (it needs the stages {needs})")
    return unmet


def _promote(settings: Settings, about: dict[str, Any]) -> None:
    """No symbolic links, so that the folder can be moved alone and outlives the results that it came from."""
    target = settings.target
    if target.exists() and not (target / "trial.json").is_file() and (target.is_file() or any(target.iterdir())):
        raise StageError(f"{target} holds files that are not a promoted trial. Move them away.")
    with replacing_folder(target) as partial:
        (partial / "adapter").mkdir()
        for path in find_trained(settings.adapter).folder.glob("adapter_*"):
            shutil.copyfile(path, partial / "adapter" / path.name)
        if settings.merged:
            shutil.copytree(settings.merged / "model", partial / "model", copy_function=_link_weights)
        if settings.card:
            shutil.copyfile(settings.card / "README.md", partial / "README.md")
        write_json(partial / "trial.json", {"schema_version": FORMAT_VERSION, **about})


def _link_weights(source: str, target: str) -> None:
    """Weights are hard links where they can be, and so take no space."""
    if source.endswith(".safetensors"):
        with suppress(OSError):  # Another filesystem, or one without links.
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def _files_to_upload(settings: Settings) -> dict[str, Path | bytes]:
    """The adapter goes at the top of the repository, where PEFT looks for it."""
    if not settings.manifest.is_file():
        raise StageError(f"there is no manifest at {settings.manifest}. Name the sweep's status.json.")
    paths = [*(settings.target / "adapter").iterdir(), *filter(Path.is_file, settings.target.iterdir())]
    files: dict[str, Path | bytes] = {"README.md": _NO_CARD, **{path.name: path for path in sorted(paths)}}
    # Read once, because the running sweep goes on replacing it.
    return {**files, "status.json": settings.manifest.read_bytes()}


if __name__ == "__main__":
    main(Settings, run, __doc__)
