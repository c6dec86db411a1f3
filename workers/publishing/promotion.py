"""Copies a sweep's best model to a stable path, and from there to the Hugging Face Hub."""

import json
import re
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workers.evaluation.gates import GATES, Gate
from workers.inference.prompting import LOCAL_FIELDS, PROMPTING
from workers.models.artifact import WEIGHTS_FOLDERS, Artifact, SavedWeights, WeightsKind
from workers.models.curves import curves_behind, keep_curves
from workers.models.weights import link_or_copy
from workers.publishing.privacy import Scrubber
from workers.publishing.prompting import prompting_of
from workers.publishing.standings import DRY_RUNS, Standings
from workers.stage.errors import StageError
from workers.stage.files import FORMAT_VERSION, JsonObject, replacing_folder, write_json

if TYPE_CHECKING:
    from huggingface_hub import HfApi, ModelInfo

# Takes the place of an earlier upload's card, which describes other weights.
_NO_CARD = b"---\nlibrary_name: peft\n---\n\nA LoRA adapter, uploaded without a model card. See `trial.json`.\n"
_NO_CARD_OF_FULL = b"---\nlibrary_name: transformers\n---\n\nUploaded without a model card. See `trial.json`.\n"
_WEIGHTS_FILE = re.compile(r"adapter_\w+\.\w+|model(-[\w-]+)?\.safetensors(\.index\.json)?")
_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


class RealModelInRepository(StageError):
    """A dry run was not uploaded, because it would have replaced a real model."""


def holds_real_trial(target: Path) -> bool:
    return (target / "trial.json").is_file() and not _records_dry_run(target / "trial.json")


def promote(standings: Standings, model: Artifact, merged: Path | None, card: Path | None, target: Path) -> None:
    """No symbolic links, so that the folder can be moved alone and outlives the results that it came from."""
    if target.exists() and not (target / "trial.json").is_file() and (target.is_file() or any(target.iterdir())):
        raise StageError(f"{target} holds files that are not a promoted trial. Move them away.")
    best, compared = standings.best, standings.result("compare")
    about = {"sweep": standings.sweep, "trial": best["id"], "params": best["params"], "metric": standings.metric}
    gates = {gate: compared.get(gate) for gate in GATES}
    with replacing_folder(target) as partial:
        kind: WeightsKind = "full" if model.tuning == "full" else "adapter"
        own, full = partial / WEIGHTS_FOLDERS[kind], WEIGHTS_FOLDERS["full"]
        if kind == "adapter":
            own.mkdir()
            for path in model.folder.glob("adapter_*"):
                shutil.copyfile(path, own / path.name)
        if merged or kind == "full":
            shutil.copytree(merged / full if merged else model.folder, partial / full, copy_function=link_or_copy)
        # So that a branch from this folder knows its base and its past.
        replace(model, weights=SavedWeights(kind, own)).write(partial)
        stage = model.folder.parent if model.folder.name == WEIGHTS_FOLDERS[kind] else model.folder
        keep_curves(curves_behind(stage, f"{standings.sweep}/{best['id']}"), partial)
        prompting_of(standings).write(partial)
        if card:
            shutil.copyfile(card / "README.md", partial / "README.md")
        record = {"schema_version": FORMAT_VERSION, **about, "value": best["metric"], "gates": gates}
        write_json(partial / "trial.json", record | ({"budget": standings.budget} if standings.is_dry_run else {}))
    print(f"Promoted {best['id']} to {target}", flush=True)
    for failure in compared.get("failures", []):
        print(f"Warning: it failed a gate: {failure}", flush=True)


def gate_alerts(standings: Standings, required: Sequence[Gate], repo_id: str) -> list[str]:
    """Why nothing may be uploaded. A gate is waived only on random weights, or with no replies to judge."""
    if standings.result("fetch").get("source") == "miniature":
        return []
    compared, unmet = standings.result("compare"), []
    for gate in dict.fromkeys(required):
        if compared.get(gate) is False:
            unmet.append(f"the gate {gate} failed")
        elif compared.get(gate) is None and (gate, compared.get("measure")) != ("anti_hacking_passed", "loss"):
            needs = "baselines, evaluate and compare" if gate == "improved" else "evaluate and compare"
            unmet.append(f"the gate {gate} was not measured (it needs the stages {needs})")
    alert = (
        f"Nothing was uploaded to {repo_id}: for the best trial, {standings.best['id']}, {' and '.join(unmet)}. "
        "To upload it all the same, launch the sweep again with publish.require=null"
    )
    return [alert] if unmet else []


def upload(repo_id: str, promoted: Path, manifest: Path, message: str, *, private: bool) -> JsonObject:
    """Send a promoted folder as one commit, so that a failure leaves the repository as it was."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    scrubber = Scrubber(_read_manifest(manifest))
    files, api = _files_to_upload(promoted, scrubber), HfApi()
    try:
        # A name with no owner comes back with the user's.
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        info = api.model_info(repo_id)
        if _records_dry_run(promoted / "trial.json") and _holds_real_model(api, repo_id, info):
            raise RealModelInRepository(
                f"Nothing was uploaded to {repo_id}: it holds a real model, which a smoke run or a rehearsal never "
                "replaces. To try an upload out, choose another artifact_repo_id"
            )
        is_private = bool(info.private)
        if private and not is_private:
            raise StageError(
                f"{repo_id} exists and is public, so nothing was uploaded. Make it private, choose another "
                "artifact_repo_id, or rerun the sweep with publish.private=false."
            )
        operations: list[Any] = [CommitOperationAdd(name, content) for name, content in files.items()]
        operations += map(CommitOperationDelete, _superseded(repo_id, info, files))
        commit = api.create_commit(repo_id, operations, commit_message=scrubber.text(message))
    except StageError:
        raise
    except Exception as error:  # The client's transport errors share no base class across its releases.
        raise StageError(
            f"cannot upload to {repo_id}: {type(error).__name__}: {' '.join(str(error).split())}\n"
            "Check the network, and that HF_TOKEN may write there. Then `rerun` the sweep: only this stage runs again."
        ) from None
    return {"repo_id": repo_id, "private": is_private, "commit": commit.oid, "url": commit.commit_url}


def _superseded(repo_id: str, info: "ModelInfo", uploaded: Collection[str]) -> list[str]:
    """The files of an earlier upload with another tuning, which would be loaded with ours or in their place."""
    names = {file.rfilename for file in info.siblings or ()}
    stale = sorted(
        name for name in names.difference(uploaded) if _WEIGHTS_FILE.fullmatch(name) or name == "config.json"
    )
    if "trial.json" in names:
        return stale
    if stale and "config.json" in uploaded:
        raise StageError(
            f"nothing was uploaded to {repo_id}: its {stale[0]} came from elsewhere, and would be loaded in place of "
            "these weights. Delete it there, or choose another artifact_repo_id."
        )
    return []


def _records_dry_run(record: Path) -> bool:
    """A trial.json that is damaged may be a real run's."""
    try:
        return dict(json.loads(record.read_bytes())).get("budget") in DRY_RUNS
    except (ValueError, TypeError):
        return False


def _holds_real_model(api: "HfApi", repo_id: str, info: "ModelInfo") -> bool:
    """Files with no trial.json are a model that came from elsewhere."""
    names = {file.rfilename for file in info.siblings or ()}
    if "trial.json" not in names:
        return bool(names - _IN_A_NEW_REPOSITORY)
    # An empty cache, or a failed request would be answered with an older copy.
    with tempfile.TemporaryDirectory() as cache:
        return not _records_dry_run(Path(api.hf_hub_download(repo_id, "trial.json", cache_dir=cache)))


def _read_manifest(path: Path) -> JsonObject:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise StageError(f"there is no manifest at {path}. Name the sweep's status.json.") from None


def _files_to_upload(promoted: Path, scrubber: Scrubber) -> dict[str, Path | bytes]:
    """The adapter, or else the full model, goes at the top of the repository, where the libraries look for it."""
    weights, card, no_card = promoted / WEIGHTS_FOLDERS["adapter"], promoted / "README.md", _NO_CARD
    if not weights.is_dir():
        weights, no_card = promoted / WEIGHTS_FOLDERS["full"], _NO_CARD_OF_FULL
    configs = {path.name: json.loads(path.read_bytes()) for path in weights.glob("*config.json")}
    # The rest is the libraries' own, and PEFT's patterns may look like paths.
    for config in configs.values():
        for key in ("base_model_name_or_path", "_name_or_path", "name_or_path"):
            if base := config.get(key):
                config[key] = scrubber.value(str(Path(base).resolve()) if Path(base).is_dir() else base)
    documents = {
        **configs,
        "trial.json": scrubber.value(json.loads((promoted / "trial.json").read_bytes())),
        "status.json": scrubber.manifest(),
    }
    if (promoted / PROMPTING).is_file():
        prompting = json.loads((promoted / PROMPTING).read_bytes()) | dict.fromkeys(LOCAL_FIELDS)
        public = scrubber.value(prompting)
        documents[PROMPTING] = public | {"is_scrubbed": public != prompting}
    return {
        **{path.name: path for path in sorted(weights.iterdir())},
        "README.md": scrubber.text(card.read_text(encoding="utf-8")).encode() if card.is_file() else no_card,
        **{name: json.dumps(document, indent=2).encode() + b"\n" for name, document in documents.items()},
    }
