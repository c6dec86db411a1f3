"""The model card's `vllm serve` line, and a request that gives the server the very prompt that training had."""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from workers.chat.plain_tools import in_plain_form
from workers.chat.template import tools_of
from workers.data.problem import Message
from workers.inference.prompting import Prompting
from workers.models.artifact import WEIGHTS_FOLDERS, find_base, find_trained
from workers.publishing.standings import Standings
from workers.sampling.sampled_model import SampledModel
from workers.sampling.settings import LORA_RANKS, engine_rank
from workers.stage.errors import StageError
from workers.stage.files import JsonObject
from workers.stage.markdown import one_line

if TYPE_CHECKING:
    from workers.chat.renderer import Renderer

SERVED_NAME = "trained"
# Training fixes the date that a template reads from the clock. Llama 3's takes it as an argument too.
_FIXED_DATE = {"date_string": "26 Jul 2024"}


def serving(standings: Standings, prompting: Prompting) -> Iterator[str]:
    """Nothing where the trial's own commands left no model that this could read."""
    fetch, stage = standings.folder("fetch"), standings.folder(standings.lineage[-1])
    if not (fetch and stage and "files" in standings.result("fetch")):
        return
    try:
        base, model = find_base(fetch).folder, find_trained(stage)
    except StageError as error:
        print(f"The card has no line for vLLM: {error}")
        return

    from workers.models.tokenizer import load_renderer

    config = {} if model.tuning == "full" else model.adapter_config
    rank = max([config.get("r", 0), *(config.get("rank_pattern") or {}).values()])
    obstacle = _why_merged(SampledModel(model.tuning, config), rank)
    renderer = load_renderer(base, prompting.chat_template_kwargs)
    length = min(prompting.max_length, _context(base) or prompting.max_length)
    # The model's own generation config may ask for a repetition penalty.
    shared = [f"--host localhost --max-model-len {length} --generation-config vllm"]
    chat, kwargs, is_exact = _as_served(renderer, prompting)
    if kwargs:
        shared.append(f"--default-chat-template-kwargs {shlex.quote(json.dumps(kwargs))}")
    whole = _command([f"{WEIGHTS_FOLDERS['full']} --served-model-name {SERVED_NAME}", *shared])
    request: JsonObject = {
        "model": SERVED_NAME,
        "messages": [{"role": turn["role"], "content": turn["content"]} for turn in chat],
        "temperature": 0,
        # vLLM refuses a request whose limit does not fit beside its prompt. With none, it takes what is left.
        **({"max_tokens": prompting.max_tokens} if 2 * prompting.max_tokens <= length else {}),
        "stop_token_ids": sorted(renderer.stop_ids),
    }
    if tools := tools_of(chat):
        # In `tools` the server would reword them, and want a parser for this model's calls.
        request |= {"chat_template_kwargs": {"tools": tools}, "skip_special_tokens": False}

    yield "### With vLLM"
    where = "Run this in the sweep's `best/`, or put this repository's id in the place of the folder"
    if not config:
        yield from (f"{where} `model`.", whole)
    elif obstacle:
        yield f"{obstacle}, so run this in the sweep's `best/`, on the `model` that the stage `merge` adds to it."
        yield whole
    else:
        template = [] if _has_template(base) else [f"--chat-template {shlex.quote(renderer.tokenizer.chat_template)}"]
        yield from (f"{where} `adapter`.", _command([*_adapter_flags(standings, rank), *template, *shared]))
        if standings.result("merge"):
            yield from ("Or serve the merged model in `best/`, whose replies rounding may change.", whole)
    yield "Then ask it:"
    yield (
        "```sh\ncurl localhost:8000/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(request))}\n```"
    )
    if not is_exact:
        yield "The server writes this chat a little otherwise than training did, as `workers.preview` shows it."


def _command(flags: list[str]) -> str:
    return "```sh\nvllm serve " + " \\\n    ".join(flags) + "\n```"


def _why_merged(model: SampledModel, rank: int) -> str | None:
    if model.tuning == "qlora":
        return "vLLM's base would not be the 4-bit one"
    if rank > LORA_RANKS[-1]:
        return f"vLLM takes a LoRA rank of up to {LORA_RANKS[-1]}"
    return model.why_unservable


def _adapter_flags(standings: Standings, rank: int) -> list[str]:
    base = '"$BASE"' if standings.has_local_base else shlex.quote(one_line(standings.base_name))
    if revision := standings.result("fetch").get("revision"):
        base += f" --revision {shlex.quote(one_line(revision))}"
    modules = f"{SERVED_NAME}={WEIGHTS_FOLDERS['adapter']}"
    return [base, f"--enable-lora --max-lora-rank {engine_rank(rank)} --lora-modules {modules}"]


def _as_served(renderer: "Renderer", prompting: Prompting) -> tuple[list[Message], JsonObject, bool]:
    """The chat and the template's arguments, and whether the template alone makes training's prompt of them."""
    opening = prompting.opening([{"role": "user", "content": "PROMPT"}])
    chat = in_plain_form(opening) if prompting.is_agent and renderer.tool_form == "plain" else opening
    without_system = [chat[-1] | {"content": "\n\n".join(turn["content"] for turn in chat)}]
    wanted, own = renderer.prompt(opening), prompting.chat_template_kwargs or {}
    for messages in (chat, without_system):
        for kwargs in (own, _FIXED_DATE | own):
            with suppress(Exception):  # A template is a program, and may fail in any way.
                plain = [{"role": turn["role"], "content": turn["content"]} for turn in messages]
                text = renderer.tokenizer.apply_chat_template(
                    plain, tokenize=False, add_generation_prompt=True, **{"tools": tools_of(messages)} | kwargs
                )
                if renderer.tokenizer.encode(text, add_special_tokens=False) == wanted:
                    return messages, kwargs, True
    return chat, own, False


def _has_template(base: Path) -> bool:
    return (base / "chat_template.jinja").is_file() or bool(
        _config(base / "tokenizer_config.json").get("chat_template")
    )


def _context(base: Path) -> int | None:
    config = _config(base / "config.json")
    length: int | None = (config.get("text_config") or config).get("max_position_embeddings")
    return length


def _config(path: Path) -> JsonObject:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
