"""Works out from a trial's stages how its model was prompted."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import TypeVar

from workers.chat.offering import runs_tools
from workers.chat.template import tools_of
from workers.data.cells import FIELD
from workers.data.problem import Message
from workers.data.records import plain_name
from workers.envs.registry import PLUGINS
from workers.evaluation.predictions import predictions_path
from workers.inference.prompting import Prompting
from workers.publishing.standings import Standings
from workers.stage.files import JsonObject, read_jsonl

T = TypeVar("T")
_ROWS_SEARCHED = 16  # An episode that failed to open has no tools.
_CHARACTERS_IN_A_TOKEN = 2  # Few, so that a reply as long as the demonstrations fits.


def prompting_of(standings: Standings) -> Prompting:
    """Of the best trial, with the limits of its evaluation."""
    recipes = [standings.result(stage).get("recipe") or {} for stage in ("evaluate", *standings.lineage[::-1])]
    env: JsonObject = next((recipe["env"] for recipe in recipes if recipe.get("env")), {})
    recipe, rows, sources = next(filter(None, recipes), {}), _rows(standings, "corpus", "test"), _sources(standings)
    played = _played(standings)
    agents = next((chat for chat in (*played.values(), *_openings(rows[:_ROWS_SEARCHED])) if runs_tools(chat)), None)
    plugin = any(plugin.name in env for plugin in PLUGINS)
    is_rewritten = any(played.get(row.get("id"), row["messages"]) != row["messages"] for row in rows)
    # A plug-in has a system message of its own, which its episodes and its demonstrations hold.
    own = list(played.values()) or _openings(_rows(standings, "demonstrate", "sft"))
    openings = [agents] if agents and played and not env.get("tools") else own if plugin else _openings(rows)
    system = _shared(chat[0]["content"] if chat[0]["role"] == "system" else None for chat in openings)
    task_prompt = next(iter(_flag(standings, "bootstrap", "--prompt")), None)
    fetch = standings.folder("fetch")
    prompts = list(dict.fromkeys(source.get("prompt") or task_prompt for source in sources or [{}]))
    seen = (*rows, *_rows(standings, "corpus", "validation"))
    columns = {plain_name(name) for row in seen for name in row.get("info", ())}
    return Prompting(
        prompts=prompts,
        fields=[name for spec in prompts for _, name in FIELD.findall(spec or "") if plain_name(name) in columns],
        system=system or (None if plugin else next(iter(_flag(standings, "corpus", "--system")), None)),
        chat_template_kwargs=recipe.get("chat_template_kwargs"),
        tools=tools_of(agents) if agents else _shared(map(tools_of, openings)),
        is_agent=bool(agents),
        tool_code=env.get("tools"),
        episodes=env.get("episodes"),
        keeps_markup=any(source.get("tool_markup") == "keep" for source in sources),
        has_environment=plugin or "environment" in env or (is_rewritten and not env.get("tools")),
        is_single_turn=bool(rows) and all(_questions(row) == 1 for row in rows),
        max_tokens=_max_tokens(recipe, rows, has_replied=bool(env.get("reward"))),
        max_length=recipe.get("max_length") or Prompting().max_length,
        gpu_dtype=recipe.get("gpu_dtype"),
        base_folder=str(fetch.resolve()) if fetch else None,
    )


def _max_tokens(recipe: JsonObject, rows: list[JsonObject], *, has_replied: bool) -> int:
    """Where the evaluation measured only a loss, nothing has shown that its limit leaves room for a reply."""
    limit: int = recipe.get("max_tokens") or Prompting().max_tokens
    if not has_replied:
        lengths = (len(turn["content"]) for row in rows for turn in row.get("demonstration", ()))
        limit = max(limit, max(lengths, default=0) // _CHARACTERS_IN_A_TOKEN)
    return min(limit, recipe.get("token_cap") or limit)


def _rows(standings: Standings, stage: str, split: str) -> list[JsonObject]:
    folder = standings.folder(stage)
    rows = read_jsonl(path) if folder and (path := folder / f"{split}.jsonl").is_file() else ()
    return [row for row in rows if "messages" in row]  # The stage may be a command of the user's own.


def _questions(row: JsonObject) -> int:
    return sum(turn["role"] == "user" for turn in (*row["messages"], *row.get("demonstration", ())))


def _openings(rows: list[JsonObject]) -> list[list[Message]]:
    return [row["messages"] for row in rows if row["messages"]]


def _played(standings: Standings) -> dict[object, list[Message]]:
    """The openings of a few episodes, since an environment writes its prompts and names its tools only then."""
    folder = standings.folder("evaluate")
    if not folder or not (path := predictions_path(folder, "test")).is_file():
        return {}
    chats = ((row["id"], row.get("conversation") or []) for row in islice(read_jsonl(path), _ROWS_SEARCHED))
    return {name: list(takewhile(lambda turn: "token_ids" not in turn, chat)) for name, chat in chats if chat}


def _shared(values: Iterable[T | None]) -> T | None:
    """None unless all are the same."""
    first, *others = list(values) or [None]
    return first if all(other == first for other in others) else None


def _sources(standings: Standings) -> list[JsonObject]:
    """Their own settings, training's first."""
    words = (word for split in ("train", "validation", "test") for word in _flag(standings, "bootstrap", f"--{split}"))
    return list(map(_settings_in, words))


def _settings_in(source: str) -> JsonObject:
    with suppress(ValueError, TypeError):
        return dict(json.loads(source))
    return {}


def _flag(standings: Standings, stage: str, flag: str) -> Iterator[str]:
    """The values that a stage's command was given. Results do not hold them, and to add them would retrain all."""
    argv = (standings.best["stages"][stage].get("args") if stage in standings.best["stages"] else None) or []
    for at, word in enumerate(argv):
        if word == flag:
            yield from takewhile(lambda value: not value.startswith("--"), argv[at + 1 :])
        elif word.startswith(f"{flag}="):
            yield word.partition("=")[2]
