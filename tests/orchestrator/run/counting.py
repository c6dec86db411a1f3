"""A trainer that resumes from its own folder, and notes each step that it really trains."""

SCRIPT = """
import argparse, json, os, pathlib, sys, time
parser = argparse.ArgumentParser()
for name, kind in (("out", pathlib.Path), ("lr", float), ("steps", int), ("seed", int)):
    parser.add_argument(f"--{name}", type=kind)
given = parser.parse_args()
project, state = pathlib.Path(os.environ["PROJECT"]), given.out / "checkpoint"
for step in range(int(state.read_text()) + 1 if state.exists() else 1, given.steps + 1):
    name = f"{given.lr:g}@{step}"
    if os.path.exists(project / f"{name}.fail"):
        sys.exit(1)
    if os.path.exists(project / f"{name}.wait"):
        (project / f"{name}.held").touch()
        while not os.path.exists(project / f"{name}.go"):
            time.sleep(0.05)
    with (project / "ran").open("a") as file:
        print(name, file=file)
    with (given.out / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": step, "lr": given.lr}), file=file)
    state.write_text(str(step))
(given.out / "result.json").write_text(json.dumps({"score": given.steps - abs(given.lr - 5) + given.seed / 100}))
"""
STAGES = """
lr: 1
steps: 9
seed: 0
stages:
  train:
    cmd: [python, train.py]
    args: {out: "${out:}", lr: "${lr}", steps: "${steps}", seed: "${seed}"}
    grows: steps
    disposable: [checkpoint]
  score:
    cmd: [cp, "${out:train}/result.json", "${out:}"]
"""


def counting_sweep(project, sweep="", more="", name="s"):
    project.write("train.py", SCRIPT)
    project.sweep(f"sweep: {{metric: score.score, {sweep}}}{STAGES}{more}", name)


def steps(**furthest):
    """`steps(lr1=2)` is what training lr 1 to step 2 notes, if no step is trained twice."""
    return sorted(f"{name[2:]}@{step}" for name, last in furthest.items() for step in range(1, last + 1))
