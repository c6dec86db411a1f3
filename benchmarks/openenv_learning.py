"""Trains SmolLM2-135M by GRPO on the OpenEnv server of openenv_doors.py, and prints its held-out reward.

Further words are the sweep's overrides, such as rl.seed=1.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import work_folder
from workers.evaluation.formatting import format_metric

SERVER = Path(__file__).resolve().with_name("openenv_doors.py")
SWEEP = {
    "defaults": [{"/pipeline": "posttrain"}, {"/model": "smollm2_135m"}, {"/task": "custom"}, "_self_"],
    "services": {
        "doors": {
            "cmd": ["python", str(SERVER), "--host", "${host:}", "--port", "${port:}"],
            "ready": "/health",
            "resources": {"cpus": 0},
        }
    },
    "task": {"environment": {"openenv": "${service:doors}"}, "system": "Name a door, briefly."},
    "model": {"memory": "2GB"},
    "corpus": {"validation_rows": 32, "test_rows": 96},
    "rl": {"max_steps": 10, "batch_size": 32, "learning_rate": 2e-4, "max_tokens": 6, "micro_batch_tokens": 512},
    # Enough for the base model to come to its colour, so that the limit does not make the gain.
    "evaluate": {"max_tokens": 16, "samples": 0, "micro_batch_tokens": 512},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="a new folder in which to keep the results")
    given, overrides = parser.parse_known_args()
    off = [f"stages.{name}.enabled=false" for name in ("check_rl", "benchmark", "merge", "publish")]
    with work_folder(given.work) as folder:
        (folder / "sweeps").mkdir()
        (folder / "sweeps/doors.yaml").write_text(json.dumps(SWEEP))
        launch = [sys.executable, "-m", "orchestrator", "+sweep=doors", "cluster.dashboard=false", *off, *overrides]
        if code := subprocess.run(launch, cwd=folder, check=False).returncode:
            sys.exit(code)
        stages = json.loads((folder / "outputs/sweeps/doors/status.json").read_text())["stages"]
    results = {stage["stage"]: stage["result"] for stage in stages}
    print("\n| mean reward, with its 95% interval | validation | test |\n| --- | --- | --- |")
    rows = [("base model", "baselines", "mean_reward"), ("after RL", "evaluate", "mean_reward")]
    for label, stage, key in [*rows, ("paired gain", "compare", "gain")]:
        figures = (format_metric(results[stage], prefix + key, signed=key == "gain") for prefix in ("validation_", ""))
        print(f"| {label} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
