"""The guide's `Trainer` script grows along an axis, and ends where a straight run does."""

import json
import re
from pathlib import Path

import pytest

from orchestrator.store.layout import Root
from orchestrator.store.needs import stored_results
from orchestrator.store.receipts import Receipt, read_verdict, record_files
from tests.guides import write_files

# An epoch has 3 steps, so one run ends with an epoch and one within the third.
LENGTHS = (3, 7, 11)


@pytest.mark.slow
def test_the_guides_trainer_script_trains_each_step_once_and_ends_as_a_straight_run(project):
    from workers.models.miniature import build_miniature

    build_miniature("llama", project.folder / "tiny", attention_dropout=0.1)
    write_files(project, "own-scripts.md")
    project.write("lines.txt", "".join(f"{n} squared is {n * n}.\n" for n in range(24)))
    project.env["HF_HUB_OFFLINE"] = "1"
    # A stage's name is in its key, so this one has nothing to grow from.
    sweep = (project.folder / "sweeps/longer.yaml").read_text()
    straight = sweep.partition("  finetune:")[2].replace("${max_steps}", str(LENGTHS[-1]))
    project.sweep(f"{sweep}  straight:{straight}", "longer")
    project.run("+sweep=longer", "base_model=tiny", f"max_steps={','.join(map(str, LENGTHS))}")

    rows = [project.stage("finetune", f"max_steps-{n}", "longer") for n in LENGTHS]
    folders = [Path(row["path"]) for row in rows]
    for folder, row, shorter, length in zip(folders, rows, (0, *LENGTHS), LENGTHS, strict=False):
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines] == list(range(1, length + 1))
        assert len(re.findall(r"\{'loss': ", Path(row["log"]).read_text())) == length - shorter
        assert [path.name for path in folder.glob("checkpoint-*")] == [f"checkpoint-{length}"]
    assert [row["grew_from"] for row in rows] == [None, *(folder.name for folder in folders[:-1])]
    assert all(row["saved_seconds"] > 0 for row in rows[1:])

    straight = project.stage("straight", name="longer")
    assert straight["grew_from"] is None
    for name in ("model/model.safetensors", "metrics.jsonl", "result.json"):
        assert (folders[-1] / name).read_bytes() == Path(straight["path"], name).read_bytes()
        assert len({(folder / name).read_bytes() for folder in folders}) == len(LENGTHS)

    root = Root.at(project.root)
    for result in stored_results(root):
        receipt = read_verdict(root, result)
        assert isinstance(receipt, Receipt)
        now = record_files([Path()], root.result_folder(result))
        assert {name: list(record) for name, record in now.items()} == receipt.files
