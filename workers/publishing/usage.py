"""The model card's section on how to load the model and get a reply."""

import json
from collections.abc import Iterator
from itertools import islice, takewhile

from workers.chat.offering import runs_tools
from workers.chat.plain_tools import in_plain_form
from workers.chat.template import tools_of
from workers.data.problem import Message
from workers.envs.registry import PLUGINS
from workers.evaluation.predictions import predictions_path
from workers.models.artifact import METHODS
from workers.models.tuning import QUANTIZATION
from workers.publishing.standings import Standings
from workers.stage.files import JsonObject, read_jsonl
from workers.stage.markdown import code

_ROWS_SEARCHED = 16  # An episode that failed to open has no tools.
_ADAPTER = "`ADAPTER` is this repository's id, or the folder that holds `adapter_config.json`."
_WHERE = {
    "lora": _ADAPTER,
    "qlora": f"{_ADAPTER} It was trained on the 4-bit base, so load that as below, with bitsandbytes installed.",
    "full": "`MODEL` is this repository's id, or the folder that holds `config.json`, such as a sweep's `best/model`.",
}
_CALLS = {
    "template": (
        "The model is an agent, and the code prints its first reply. Run each call in it, add the reply with its "
        "`tool_calls` and a `tool` message for each result, and generate again, until a reply calls nothing."
    ),
    "plain": (
        "The model is an agent, and the code prints its first reply. Its chat template has no form for tools, so they "
        'are listed in the system message, and it calls one by writing `<call>NAME {"ARGUMENT": VALUE}</call>`. Add '
        "the reply as it is, then one `user` message with a line `<result>...</result>` for each call, and generate "
        "again, until a reply calls nothing."
    ),
    None: (
        "The model is an agent. No evaluation or check recorded how it was given its tools, so the code may be "
        "incomplete: if its chat template has no form for them, prompt it as `python -m workers.preview` shows."
    ),
}


def usage(standings: Standings) -> Iterator[str]:
    system, tools = _shared_system(standings), None
    measured = map(standings.result, ("evaluate", *(f"check_{method}" for method in METHODS)))
    form = next((result["tool_form"] for result in measured if "tool_form" in result), None)
    if opening := _agents_opening(standings):
        system, tools = _as_prompted(opening, form)
    messages = f'{{"role": "system", "content": {system!r}}}, ' * bool(system) + '{"role": "user", "content": PROMPT}'
    recipe = standings.result("evaluate").get("recipe") or standings.result(standings.lineage[0]).get("recipe", {})
    options = f", **{kwargs!r}" if (kwargs := recipe.get("chat_template_kwargs")) else ""
    options += ", tools=tools" * bool(tools)
    offered = f"tools = {tools!r}\n" * bool(tools)
    # bitsandbytes loads onto a GPU where there is one.
    moved = ".to(model.device)" * (standings.tuning == "qlora")
    where = _WHERE[standings.tuning]
    if standings.has_local_base and standings.tuning != "full":
        where += (
            f" `BASE` is the folder of {code(standings.base_name)} that it was trained on. "
            "That is not this sweep's `best/model`, which has the adapter merged in already."
        )
    yield "## Use"
    yield (
        f"{where} "
        "`PROMPT` is a question, worded as in the training rows. Where their system messages differ, add its own."
    )
    yield (
        f"```python\n{_loading(standings)}\n\n"
        f"{offered}messages = [{messages}]\n"
        "inputs = tokenizer.apply_chat_template(\n"
        f'    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"{options}\n){moved}\n'
        "tokens = model.generate(\n"
        f"    **inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens={recipe.get('max_tokens', 512)}\n)\n"
        # A template's tags around a call may be special tokens.
        f'print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens={not tools}))\n```'
    )
    if opening:
        yield _CALLS[form]
    if standings.tuning == "qlora" and standings.result("merge"):
        yield (
            "The sweep's `best/model` is this adapter merged into the dequantized base. "
            "`AutoModelForCausalLM.from_pretrained` loads it with neither PEFT nor bitsandbytes."
        )


def _agents_opening(standings: Standings) -> list[Message] | None:
    """As it was played if it was, since an outside environment names its tools only then."""
    evaluation, corpus = standings.folder("evaluate"), standings.folder("corpus")
    for path in (evaluation and predictions_path(evaluation, "test"), corpus and corpus / "test.jsonl"):
        for row in islice(read_jsonl(path), _ROWS_SEARCHED) if path and path.is_file() else ():
            if runs_tools(chat := row.get("conversation") or row.get("messages") or []):
                return list(takewhile(lambda message: message["role"] != "assistant", chat))
    return None


def _as_prompted(opening: list[Message], form: str | None) -> tuple[str | None, list[JsonObject] | None]:
    """The system message, and the tools that the template is given."""
    if form == "plain":
        opening = in_plain_form(opening)
    return opening[0]["content"] if opening[0]["role"] == "system" else None, tools_of(opening)


def _loading(standings: Standings) -> str:
    imports = "from transformers import AutoModelForCausalLM, AutoTokenizer"
    if standings.tuning == "full":
        return (
            f"{imports}\n\ntokenizer = AutoTokenizer.from_pretrained(MODEL)\n"
            "model = AutoModelForCausalLM.from_pretrained(MODEL)"
        )
    revision = standings.result("fetch").get("revision")
    base = json.dumps(standings.base_name) + (f", revision={json.dumps(revision)}" if revision else "")
    if standings.has_local_base:  # Its last name alone might lead to another model.
        base = "BASE"
    config = quantized = ""
    if standings.tuning == "qlora":
        arguments = ", ".join(f"{name}={value!r}" for name, value in QUANTIZATION.items())
        imports, quantized = f"{imports}, BitsAndBytesConfig", ", quantization_config=in_4_bits"
        config = f"in_4_bits = BitsAndBytesConfig({arguments})\n"
    return (
        f"from peft import PeftModel\n{imports}\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({base})\n"
        f"{config}base = AutoModelForCausalLM.from_pretrained({base}{quantized})\n"
        "model = PeftModel.from_pretrained(base, ADAPTER)"
    )


def _shared_system(standings: Standings) -> str | None:
    """The system message of every test problem, whether `task.system` gave it or the source did."""
    # A plug-in has a system message of its own, which its demonstrations hold.
    env = standings.result(standings.lineage[-1]).get("recipe", {}).get("env") or {}
    if "sft" not in standings.lineage and any(plugin.name in env for plugin in PLUGINS):
        return None
    stage, split = ("demonstrate", "sft") if "demonstrate" in standings.best["stages"] else ("corpus", "test")
    if not (folder := standings.folder(stage)) or not (path := folder / f"{split}.jsonl").is_file():
        return None
    openings = (row["messages"][0] for row in read_jsonl(path) if row["messages"])
    systems = {opening["content"] if opening["role"] == "system" else None for opening in openings}
    return systems.pop() if len(systems) == 1 else None
