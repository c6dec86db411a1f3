"""Promote a sweep's best trial to a stable path, and upload it to the Hugging Face Hub if a repository is named."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from workers.evaluation.gates import Gate
from workers.models.artifact import find_trained
from workers.publishing.promotion import RealModelInRepository, gate_alerts, holds_real_trial, promote, upload
from workers.publishing.standings import Standings, read_standings
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, write_result
from workers.stage.settings import ADDED, Options


class Settings(Options):
    trials: Path
    """The orchestrator's file of trials."""
    adapter: Path
    """The folder of the best trial's last training stage."""
    merged: Path | None = None
    """The folder of its merge stage."""
    card: Path | None = None
    """The folder of the report stage."""
    manifest: Path
    """The sweep's status.json."""
    target: Path
    """The stable path. What it holds is replaced, but never a real trial by a smoke run or a rehearsal."""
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
    standings, repo_id = read_standings(settings.trials), settings.repo_id
    target = _target_for(standings, settings)
    promote(standings, find_trained(settings.adapter), settings.merged, settings.card, target)
    result: JsonObject = {"trial": standings.best["id"], "uploaded": False}
    if target != settings.target:
        kept = f"{settings.target} keeps the winner of a real run. That of budget={standings.budget} is in {target}"
        result["highlights"] = [kept + (f", and nothing was uploaded to {repo_id}." if repo_id else ".")]
        print(*result["highlights"])
    elif repo_id and not settings.upload:
        print(f"Nothing was uploaded to {repo_id}: publish.upload is false, as it is in a rehearsal")
    elif repo_id and (alerts := gate_alerts(standings, settings.require, repo_id)):
        result["alerts"] = alerts
        print(*alerts)
    elif repo_id:
        message = f"Trial {standings.best['id']} of the sweep {standings.sweep}"
        try:
            result |= upload(repo_id, target, settings.manifest, message, private=settings.private)
        except RealModelInRepository as refusal:
            result["alerts"] = [str(refusal)]
            print(refusal)
        else:
            result["uploaded"] = True
            print(f"Uploaded: {result['url']}")
    write_result(settings.output_dir, result)


def _target_for(standings: Standings, settings: Settings) -> Path:
    if not (standings.is_dry_run and holds_real_trial(settings.target)):
        return settings.target
    aside = settings.output_dir / "best"
    if aside.resolve().is_relative_to(settings.target.resolve()):
        raise StageError(
            f"{settings.target} holds the winner of a real run, which budget={standings.budget} must not change. "
            "Give another --output-dir."
        )
    return aside


if __name__ == "__main__":
    main(Settings, run, __doc__)
