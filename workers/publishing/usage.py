"""The model card's section on how to load the model and get a reply."""

import json
from collections.abc import Iterator

from workers.chat.plain_tools import in_plain_form
from workers.chat.template import tools_of
from workers.inference.prompting import Prompting
from workers.models.artifact import METHODS
from workers.models.tuning import QUANTIZATION
from workers.publishing.prompting import prompting_of
from workers.publishing.serving import serving
from workers.publishing.standings import Standings
from workers.stage.markdown import code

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
    prompting = prompting_of(standings)
    yield "## Use"
    yield from _commands(prompting)
    yield "### With Transformers"
    yield from _in_python(standings, prompting)
    yield from serving(standings, prompting)


def _commands(prompting: Prompting) -> Iterator[str]:
    yield "These prompt the model as training did. `BEST` is the sweep's `best/`, or this repository's id."
    tools = " --tools TOOLS" * bool(prompting.tool_code)
    yield (
        f"```sh\npython -m workers.predict --model BEST --input new.csv --output labelled.csv{tools}\n"
        f"python -m workers.chat --model BEST{tools}\n```"
    )
    if tools:
        yield "`TOOLS` is the task's `task.tools`, which runs the model's calls."
    if prompting.has_environment:
        yield "The model was trained in an environment, which they do not play: they give only its first reply."
    if not (spec := prompting.prompts[0]):
        yield "Below, `PROMPT` is a question, worded as in the training rows."
    elif "{" in spec:
        template = code(json.dumps(spec, ensure_ascii=False))
        yield f"Below, `PROMPT` is the template {template}, filled with a row's columns."
    else:
        yield f"Below, `PROMPT` is a row's {code(spec)}."


def _in_python(standings: Standings, prompting: Prompting) -> Iterator[str]:
    measured = map(standings.result, ("evaluate", *(f"check_{method}" for method in METHODS)))
    form = next((result["tool_form"] for result in measured if "tool_form" in result), None)
    opening = prompting.opening([{"role": "user", "content": ""}])
    opening = in_plain_form(opening) if prompting.is_agent and form == "plain" else opening
    system, tools = opening[0]["content"] if opening[0]["role"] == "system" else None, tools_of(opening)
    messages = f'{{"role": "system", "content": {system!r}}}, ' * bool(system) + '{"role": "user", "content": PROMPT}'
    options = f", **{kwargs!r}" if (kwargs := prompting.chat_template_kwargs) else ""
    options += ", tools=tools" * bool(tools)
    offered = f"tools = {tools!r}\n" * bool(tools)
    # bitsandbytes loads onto a GPU where there is one.
    moved = ".to(model.device)" * (standings.tuning == "qlora")
    where = _WHERE[standings.tuning]
    if standings.has_local_base and standings.tuning != "full":
        where += f" `BASE` is the folder of {code(standings.base_name)} that it was trained on."
        if standings.result("merge"):
            where += " That is not this sweep's `best/model`, which has the adapter merged in already."
    yield f"{where} Where the rows' system messages differ, add the row's own."
    yield (
        f"```python\n{_loading(standings)}\n\n"
        f"{offered}messages = [{messages}]\n"
        "inputs = tokenizer.apply_chat_template(\n"
        f'    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"{options}\n){moved}\n'
        "tokens = model.generate(\n"
        f"    **inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens={prompting.max_tokens}\n)\n"
        # A template's tags around a call may be special tokens.
        f'print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens={not tools}))\n```'
    )
    if prompting.is_agent:
        yield _CALLS[form]
    if standings.tuning == "qlora" and standings.result("merge"):
        yield (
            "The sweep's `best/model` is this adapter merged into the dequantized base. "
            "`AutoModelForCausalLM.from_pretrained` loads it with neither PEFT nor bitsandbytes."
        )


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
