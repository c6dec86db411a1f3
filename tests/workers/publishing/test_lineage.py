"""compare, ablations and the card over the stages that the release stored, with and without records."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.orchestrator.harness import REPOSITORY
from workers import ablations, compare, report
from workers.models.artifact import find_trained, read_artifact
from workers.stage.files import read_result, write_json

RELEASED = REPOSITORY / "tests/released/rehearsal/outputs/stages"

# All that a method adds downstream of its training: an entry in METHODS, and a flag.
WITH_ORPO = """
from pathlib import Path
from workers.models.artifact import METHODS

METHODS.update(orpo="odds-ratio optimisation", rl=METHODS.pop("rl"))
from workers import ablations, compare, report

for stage in (compare, ablations):
    class Settings(stage.Settings):
        orpo: Path | None = None

    policies = {"base": "baselines", "sft": "evaluate_sft", "orpo": "evaluate_orpo", "rl": "evaluate"}
    stage.run(Settings(**policies, output_dir=stage.__name__.removeprefix("workers.")))
report.run(report.Settings(trials="trials.json", output_dir="report"))
"""


@pytest.fixture
def root(tmp_path):
    for folder in RELEASED.iterdir():
        shutil.copytree(folder, tmp_path / folder.name.partition("-")[0])
    return tmp_path


def write_trials(root):
    stages = {folder.name: {"path": str(folder)} for folder in root.iterdir() if folder.is_dir()}
    trial = {"id": read_result(root / "report")["trial"], "stages": stages}
    write_json(root / "trials.json", {"sweep": "qwen_sizes", "metric": None, "best": trial["id"], "trials": [trial]})
    return root / "trials.json"


@pytest.mark.parametrize("recorded", [(), ("sft",), ("rl",), ("fetch", "sft", "rl", "merge")])
def test_old_and_new_folders_in_any_mix_give_the_card_of_the_release(root, recorded):
    for earlier, stage, kind in [("fetch", "sft", "adapter"), ("sft", "rl", "adapter"), ("rl", "merge", "full")]:
        if stage in recorded:
            read_artifact(root / earlier).child(stage, kind, root / stage).write(root / stage)
    if "fetch" in recorded:
        read_artifact(root / "fetch").write(root / "fetch")
    report.run(report.Settings(trials=write_trials(root), output_dir=root / "again"))
    card, (figures, use) = (
        (root / "again/README.md").read_text(),
        (root / "report/README.md").read_text().split("## Use"),
    )
    assert card.partition("## Use")[0] == figures
    # That section has gained other ways to use the model, and takes the limit that the budget gave the evaluation.
    assert use[use.index("```python") :].replace("tokens=512", "tokens=16") in card


@pytest.mark.parametrize("stage", [compare, ablations])
def test_released_predictions_give_the_released_result(root, stage):
    policies = {"base": root / "baselines", "sft": root / "evaluate_sft", "rl": root / "evaluate"}
    training = {"training": root / "rl"} if stage is compare else {}
    stage.run(stage.Settings(**policies, **training, output_dir=root / "again"))
    now, released = [
        json.loads((folder / "result.json").read_text(), parse_float=lambda text: round(float(text), 9))
        for folder in (root / "again", root / stage.__name__.removeprefix("workers."))
    ]
    assert {key: now[key] for key in released} == released


def test_a_kept_step_is_told_as_that_of_the_method_in_the_record(root):
    result = read_result(root / "sft") | {"kept_step": 0, "steps": 9}
    write_json(root / "sft/result.json", result)
    compare.run(compare.Settings(sft=root / "evaluate_sft", training=root / "sft", output_dir=root / "again"))
    (highlight,) = read_result(root / "again")["highlights"]
    assert "in SFT's 9 steps beat its start, so the final model is the base model's" in highlight


@pytest.mark.parametrize(("kept", "words"), [(0, "so it changed nothing."), (3, "weights of step 3 of 9,")])
def test_the_card_says_that_sft_kept_an_earlier_step(root, kept, words):
    write_json(root / "sft/result.json", read_result(root / "sft") | {"kept_step": kept, "steps": 9})
    report.run(report.Settings(trials=write_trials(root), output_dir=root / "again"))
    assert words in (root / "again/README.md").read_text()


def test_a_method_between_sft_and_rl_reaches_compare_ablations_and_the_card(root):
    shutil.copytree(root / "sft", root / "orpo")
    shutil.copytree(root / "evaluate_sft", root / "evaluate_orpo")
    for earlier, stage in [("sft", "orpo"), ("orpo", "rl")]:
        find_trained(root / earlier).child(stage, "adapter", root / stage).write(root / stage)
    write_trials(root)
    code = f"import sys; sys.path[0] = {str(REPOSITORY)!r}{WITH_ORPO}"
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True)
    assert [read_result(root / "compare")[key] for key in ("policy", "gain_over_orpo", "orpo_gain")] == ["rl", 0, 0]
    assert {"orpo_over_sft", "rl_over_orpo"} <= read_result(root / "ablations").keys()
    card = (root / "report/README.md").read_text()
    wanted = ["fine-tuning and then odds-ratio optimisation and then reinforcement learning", "| SFT and ORPO |"]
    wanted += ["| SFT and ORPO and RL (this model) |", "| over ORPO |", "| setting | sft | orpo | rl |"]
    assert [text for text in wanted if text not in card] == []
