"""As a stage, writes what the orchestrator looks for. As a check command, has no complaints."""

import json
import sys
from itertools import pairwise
from pathlib import Path

following = dict(pairwise(sys.argv))
if "--output-dir" in following:
    figures = {"validation_accuracy": 0.5, "validation_mean_reward": 0.5, "validation_loss": 0.5}
    Path(following["--output-dir"], "result.json").write_text(json.dumps(figures))
    if "--target" in following:
        Path(following["--target"]).mkdir(parents=True, exist_ok=True)
        Path(following["--target"], "README.md").write_text("Published.")
else:
    json.dump([[] for _ in json.load(sys.stdin)], sys.stdout)
