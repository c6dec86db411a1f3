"""One trial's real stages, run in this process, with the file of trials that a launch would give the last two."""

import importlib
import json
import re
import shlex
import shutil

from tests.orchestrator.harness import REPOSITORY
from workers.stage.command import parse
from workers.stage.files import write_json

SYSTEM = 'It\'s "one" letter, $HOME.'
PROMPT = "Say: {text}"
TEMPLATE_KWARGS = {"enable_thinking": False}
TRAINING_ROWS = "text,label\n" + "".join(f"{'x' * (n // 2)} {a},{a}\n" for n, a in enumerate("ab" * 6))
TEST_ROWS = "text,label\ny a,a\nyy b,b\nz z a,a\nw b,b\n"
TOOLS = f"{REPOSITORY}/tests/workers/envs/tools/shop.py:add"
# It shows the tools and its argument, so that a prompt without either has other tokens.
_TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    '<do>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</do>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '~' if enable_thinking is false }}{% endif %}"
)


def copy_as_base(miniature, folder):
    shutil.copytree(miniature, folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def command(module, *words):
    found = importlib.import_module(f"workers.{module}")
    found.run(parse(found.Settings, list(map(str, words))))


def run_trial(folder, model, *, tuning="lora", merges=False, tools=None):
    """Returns its best/. Every other stage's folder lies beside that, under the stage's name."""
    stages = {}

    def stage(name, *words):
        words = [*map(str, words), "--output-dir", str(folder / name)]
        command(name, *words)
        stages[name] = {"path": str(folder / name), "args": ["python", "-m", f"workers.{name}", *words]}
        trial = {"id": "t", "params": {}, "metric": None, "model_id": str(model), "stages": stages}
        write_json(folder / "trials.json", {"sweep": "s", "metric": None, "best": "t", "trials": [trial]})

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.csv").write_text(TRAINING_ROWS)
    (folder / "test.csv").write_text(TEST_ROWS)
    sources = ["--train", folder / "train.csv", "--test", folder / "test.csv"]
    stage("bootstrap", *sources, "--prompt", PROMPT, "--answer", "label")
    stage("fetch", "--id", model)
    stage("corpus", "--data", folder / "bootstrap", "--system", SYSTEM, *(["--tools", tools] if tools else []))
    shared = ["--model", folder / "fetch", "--corpus", folder / "corpus"]
    shared += ["--chat-template-kwargs", json.dumps(TEMPLATE_KWARGS)]
    stage("sft", *shared, "--device", "cpu", "--tuning", tuning, "--epochs", 2, "--learning-rate", 3e-3)
    shared += ["--adapter", folder / "sft"]
    env = json.dumps({"reward": "exact"} | ({"tools": [tools]} if tools else {}))
    stage("evaluate", *shared, "--device", "cpu", "--env", env, "--max-tokens", 3, "--max-length", 1024, "--samples", 0)
    if merges:
        stage("merge", *shared)
    stage("report", "--trials", folder / "trials.json")
    write_json(folder / "status.json", {})
    given = ["--adapter", folder / "sft", "--card", folder / "report", *["--merged", folder / "merge"] * merges]
    given += ["--manifest", folder / "status.json", "--target", folder / "best"]
    stage("publish", "--trials", folder / "trials.json", *given)
    return folder / "best"


def serving_in(card):
    """The card's `vllm serve` lines as they are written, and the address and the body of its request."""
    blocks = re.findall(r"```sh\n(.*?)\n```", card, re.DOTALL)
    [curl] = (shlex.split(block) for block in blocks if block.startswith("curl "))
    return [block for block in blocks if block.startswith("vllm serve ")], curl[1], json.loads(curl[-1])
