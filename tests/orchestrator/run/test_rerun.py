import textwrap
from pathlib import Path

SWEEP = """
size: null
rl: {batch: 4096}
sft: {epochs: 1}
sweep:
  params: {size: [tiny, small, medium, large, huge]}
stages:
  sft: {cmd: [bash, sft.sh, "${size}", "${sft.epochs}", "${out:}"]}
  rl: {cmd: [bash, rl.sh, "${size}", "${rl.batch}", "${out:sft}"]}
  report: {cmd: [bash, -c, ran report], scope: sweep}
"""
RL = """
if [[ $1 =~ large|huge && $2 -gt 2048 ]]; then echo "torch.OutOfMemoryError: CUDA out of memory."; exit 1; fi
ran rl $1 $2
"""


def newly_ran(project):
    ran = project.ran()
    (project.folder / "ran").unlink(missing_ok=True)
    return ran


def test_the_large_trials_run_out_of_memory_and_a_rerun_finishes_those_alone(project):
    project.sweep(SWEEP)
    project.write("sft.sh", 'ran sft $1; touch "$3/adapter"')
    project.write("rl.sh", RL)
    output = project.run("+sweep=s", code=1)
    assert output.count("Cause: Out of GPU memory") == 2
    assert [trial["state"] for trial in project.manifest()["trials"]] == ["ok", "ok", "ok", "failed", "failed"]
    newly_ran(project)

    assert "axes" in project.run("rerun", "s", "size=tiny", code=2)
    assert "axes" in project.run("rerun", "s", "rl.batch=1,2", code=2)
    assert "--force sft" in project.run("rerun", "s", "sft.epochs=2", code=2)
    assert "Did you mean rl.batch?" in project.run("rerun", "s", "rl.bach=2", code=2)
    assert "Did you mean '*huge*'?" in project.run("rerun", "s", "--trial", "huge", code=2)
    assert "Did you mean sft?" in project.run("rerun", "s", "--force", "sfft", code=2)
    assert project.manifest()["segment"] == 1

    # A rerun starts from the saved config, and keeps finished work whatever has been edited.
    project.sweep("broken: [")
    project.write("sft.sh", "exit 1")
    output = project.run("rerun", "s", "rl.batch=2048", "--trial", "*large")
    assert "although sft.sh changed" in output
    assert "sweeps/s.yaml has changed, but a rerun uses the saved config" in output
    assert newly_ran(project) == ["report", "rl large 2048"]
    assert project.manifest()["status"] == "failed"
    assert "CUDA out of memory" in project.stage("rl", "size-huge")["error_message"]

    output = project.run("rerun", "s", "rl.batch=2048")
    assert newly_ran(project) == ["report", "rl huge 2048"]
    manifest = project.manifest()
    assert (manifest["status"], len(manifest["completed_run_ids"])) == ("ok", 5)
    attempts = [(row["segment"], row["reason"]) for row in project.rows("rl") if row["run_ids"] == ["size-huge"]]
    assert attempts == [(1, "oom"), (3, None)]
    assert [project.stage("rl", f"size-{size}")["args"][3] for size in ("tiny", "huge")] == ["4096", "2048"]
    assert "rl ran with rl.batch=2048 in: size-large, size-huge" in project.run("status", "s")
    assert "0 to run" in project.run("rerun", "s")

    # The entry that it prints makes a plain launch find the same results.
    assert "- when: {size: huge}\n      set: {rl.batch: 2048}" in output
    cases = "  cases:\n    - when: {size: [large, huge]}\n      set: {rl.batch: 2048}\nstages:"
    project.sweep(textwrap.dedent(SWEEP).replace("stages:", cases))
    project.write("sft.sh", 'ran sft $1; touch "$3/adapter"')
    assert "0 to run" in project.run("+sweep=s")


GENERATIONS = """
stages:
  a: {cmd: [bash, -c, 'ran a; ls "$0" > "$0/found"; echo $RANDOM > "$0/weights"', "${out:}"]}
  b: {cmd: [bash, -c, 'ran b; cp "$0/weights" fixed.txt', "${out:a}"], outputs: [fixed.txt]}
  c: {cmd: [bash, -c, ran c]}
"""


def test_forcing_or_damage_starts_a_new_generation_and_other_sweeps_keep_theirs(project):
    project.sweep(GENERATIONS)
    project.run("+sweep=s")
    project.run("+sweep=s", "sweep.name=other", "stages.b.enabled=false")
    first = project.stage("a")
    newly_ran(project)

    project.run("rerun", "s", "--force", "a")
    second = project.stage("a")
    assert newly_ran(project) == ["a", "b"]
    assert (second["key"], second["generation"]) == (first["key"], 2)
    assert Path(second["path"], "found").read_text() == "found\n"
    assert "0 to run" in project.run("+sweep=s")
    project.run("+sweep=s", "sweep.name=other", "stages.b.enabled=false")
    assert project.stage("a", name="other")["path"] == first["path"]

    (project.folder / "fixed.txt").unlink()
    assert "run   b: fixed.txt is gone" in project.run("plan", "--full", "+sweep=s")
    weights = Path(second["path"], "weights")
    weights.write_text("x" * weights.stat().st_size)
    assert "run   a: weights has changed" in project.run("plan", "--full", "+sweep=s")
    project.run("+sweep=s")
    assert newly_ran(project) == ["a", "b"]
    assert project.stage("a")["generation"] == 3


LAST_STAGES = """
stages:
  train: {cmd: [bash, -c, ran train]}
  card: {scope: sweep, cmd: [bash, -c, 'ran card; echo words > "$0/card"', "${out:}"], inputs: [style.txt]}
  upload: {scope: sweep, cmd: [bash, -c, 'ran upload; cat "$0/card" online', "${out:card}"]}
"""


def test_a_kept_stage_of_the_whole_sweep_is_what_the_next_one_gets(project):
    project.sweep(LAST_STAGES)
    project.write("style.txt", "old")
    project.run("+sweep=s", code=1)
    newly_ran(project)
    project.write("style.txt", "newer")
    project.write("online", "")
    project.run("rerun", "s")
    assert newly_ran(project) == ["upload"]
