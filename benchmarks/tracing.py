"""What it costs a stage that its reads are traced. Exits 1 if a stage that trains pays 2% or more.

One sweep runs each script with and without the tracer, at once and on one core, so that both meet the same noise. A
stage's time is its process's CPU time, and the time from its end to its receipt.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import measure

_LIMIT = 0.02
_FILES = 2000
_FRAME = """
import json, os, sys, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
{}
json.dump(dict(seconds=time.process_time()), open(sys.argv[1] + "/result.json", "w"))
"""
SCRIPTS = {
    "training": """
import torch, transformers
config = transformers.Qwen2Config(
    vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=2,
)
model = transformers.Qwen2ForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(STEPS):
    tokens = torch.tensor([list(open(f"data/{step % 300}", "rb").read(64))])
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "nothing": "",
    "reading": f"for n in range({_FILES}): open(f'data/{{n}}', 'rb').read()",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1500, help="of training")
    arguments = parser.parse_args()
    repeats = arguments.repeats
    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stages, before = {}, list[str]()
        for script, text in SCRIPTS.items():
            (folder / f"{script}.py").write_text(_FRAME.format(text.replace("STEPS", str(arguments.steps))))
            for n in range(repeats):
                off = ["env", "-u", "ORCHESTRATOR_TRACE", "-u", "ORCHESTRATOR_TRACER", "-u", "PYTHONPATH"]
                for way, prefix in (("plain", off), ("traced", ["env"]))[:: 1 if n % 2 else -1]:
                    command = [*prefix, sys.executable, f"{script}.py", "${out:}"]
                    stages[f"{script}_{way}_{n}"] = {"cmd": command, "needs": before}
                before = list(stages)[-2:]
        for child in ("sweeps", "data"):
            (folder / child).mkdir()
        for n in range(_FILES):
            (folder / f"data/{n}").write_bytes(bytes(range(256)) * 16)
        (folder / "sweeps/s.yaml").write_text(
            json.dumps({"stages": stages, "cluster": {"dashboard": False, "cpus": 2}})
        )
        measure([sys.executable, "-m", "orchestrator", "+sweep=s"], folder / "log", cwd=folder)
        for path in folder.glob("outputs/receipts/*.json"):
            receipt = json.loads(path.read_text())
            afterwards = path.stat().st_mtime - receipt["attempt"]["finished_at"]
            seconds[path.name.partition("-")[0]] = receipt["figures"]["seconds"] + afterwards
    shares = {}
    for script in SCRIPTS:
        plain = [seconds[f"{script}_plain_{n}"] for n in range(repeats)]
        added = [seconds[f"{script}_traced_{n}"] - plain[n] for n in range(repeats)]
        shares[script] = statistics.median(added) / statistics.median(plain)
        print(
            f"{script}: {statistics.median(plain):.3f} s alone, and the tracer adds {statistics.median(added):.3f} s "
            f"({min(added):.3f} to {max(added):.3f}), or {shares[script]:.1%}"
        )
    return int(shares["training"] >= _LIMIT)


if __name__ == "__main__":
    sys.exit(main())
