"""What it costs a stage that its reads are traced. Exits 1 if a stage that trains pays 2% or more.

One sweep runs each script in turns with and without the tracer. A stage's time is from its start to its receipt.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.measuring import measure

_LIMIT = 0.02
_FILES = 2000
SCRIPTS = {
    "training": """
import torch, transformers
config = transformers.Qwen2Config(
    vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=2,
)
model = transformers.Qwen2ForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(300):
    tokens = torch.tensor([list(open(f"data/{step}", "rb").read(64))])
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "nothing": "",
    "reading": f"for n in range({_FILES}): open(f'data/{{n}}', 'rb').read()",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stages, before = {}, list[str]()
        for script, text in SCRIPTS.items():
            (folder / f"{script}.py").write_text(text)
            for n in range(repeats):
                off = ["env", "-u", "ORCHESTRATOR_TRACE", "-u", "ORCHESTRATOR_TRACER", "-u", "PYTHONPATH"]
                for way, prefix in (("plain", off), ("traced", ["env"]))[:: 1 if n % 2 else -1]:
                    stages[f"{script}_{way}-{n}"] = {"cmd": [*prefix, sys.executable, f"{script}.py"], "needs": before}
                    before = [f"{script}_{way}-{n}"]
        for child in ("sweeps", "data"):
            (folder / child).mkdir()
        for n in range(_FILES):
            (folder / f"data/{n}").write_bytes(bytes(range(256)) * 16)
        (folder / "sweeps/s.yaml").write_text(json.dumps({"stages": stages, "cluster": {"dashboard": False}}))
        measure([sys.executable, "-m", "orchestrator", "+sweep=s"], folder / "log", cwd=folder)
        for path in folder.glob("outputs/receipts/*.json"):
            started = json.loads(path.read_text())["attempt"]["started_at"]
            seconds[path.name.partition("-")[0]].append(path.stat().st_mtime - started)
    shares = {}
    for script in SCRIPTS:
        plain, traced = (seconds[f"{script}_{way}"] for way in ("plain", "traced"))
        added = statistics.median(traced) - statistics.median(plain)
        shares[script] = added / statistics.median(plain)
        print(
            f"{script}: {statistics.median(plain):.3f} s ({min(plain):.3f} to {max(plain):.3f}) without, "
            f"{added:+.3f} s ({shares[script]:+.1%}) with the tracer"
        )
    return int(shares["training"] >= _LIMIT)


if __name__ == "__main__":
    sys.exit(main())
