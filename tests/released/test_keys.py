"""An upgrade retrains nothing: a key changes only where a stage's `version`, or an earlier stage's, was raised."""

import json
import os
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# By sweep: its overrides, and each result with its trials and what its key was made from.
PINNED = json.loads((HERE / "keys.json").read_text())


def launch_on_stand_ins(project, sweep, overrides):
    """Each stage's result and identity, by trial and stage."""
    shutil.copytree(HERE / "stand_in", project.folder, dirs_exist_ok=True)
    shutil.copytree(HERE / "sweeps", project.folder / "sweeps")
    path = os.pathsep.join([str(project.folder), project.env["PYTHONPATH"]])
    cluster = ("cluster.gpus=1", "cluster.cpus=2", "cluster.memory=64GB", "cluster.dashboard=false")
    launch = project.start(f"+sweep={sweep}", *overrides, *cluster, env={"PYTHONPATH": path})
    launch.process.wait(300)  # The exit code also reflects gates, which stand-ins do not measure.
    stages = project.manifest(sweep)["stages"]
    assert {stage["state"] for stage in stages} == {"ok"}, launch.output
    found = {}
    for stage in stages:
        result = Path(stage["path"]).name
        receipt = json.loads((project.root / "receipts" / f"{result}.json").read_text())
        found |= {(trial, stage["stage"]): (result, receipt["identity"]) for trial in stage["run_ids"]}
    return found


def own_part(identity):
    return {name: value for name, value in identity.items() if name != "needs"}


@pytest.mark.slow
@pytest.mark.parametrize("sweep", PINNED)
def test_keys_are_the_released_ones_unless_a_version_was_raised(project, sweep):
    pinned = PINNED[sweep]["results"]
    found = launch_on_stand_ins(project, sweep, PINNED[sweep]["overrides"])

    def now(result):
        return [found[trial, pinned[result]["identity"]["stage"]] for trial in pinned[result]["trials"]]

    def is_raised(result):
        return any(int(identity["version"]) > int(pinned[result]["identity"]["version"]) for _, identity in now(result))

    def may_change(result):
        needs = dict(pinned[result]["identity"]["needs"])
        # A stage of the whole sweep is also keyed on every result of every trial.
        trials = [name for name in pinned if pinned[name]["scope"] == "trial"] if needs.pop("the trials", None) else []
        return is_raised(result) or any(map(may_change, [*needs.values(), *trials]))

    for result, released in pinned.items():
        for new_result, identity in now(result):
            if not is_raised(result):
                assert own_part(identity) == own_part(released["identity"])
            if not may_change(result):
                assert (new_result, identity["needs"]) == (result, released["identity"]["needs"])
