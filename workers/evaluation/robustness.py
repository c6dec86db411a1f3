"""Measures how much a model loses on perturbed prompts, against its saved predictions on the clean ones."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from workers.chat.offering import runs_tools
from workers.chat.template import typed_call
from workers.data.problem import Problem, read_split
from workers.evaluation.evaluator import Evaluation, Evaluator, open_evaluator
from workers.evaluation.formatting import format_gain, metrics_line
from workers.evaluation.metrics import paired_gain, primary_metric, split_metrics, truncation_note
from workers.evaluation.predictions import predictions_path, read_evaluation, read_predictions
from workers.evaluation.settings import CONDITIONS, Perturbation, ScoringSettings
from workers.models.artifact import Artifact
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, write_jsonl

_TYPO_SHARE = 0.15
_PRIVATE_SIGNS = 0x100000  # Unicode leaves this plane to programs.
_ASIDES = (
    "By the way, it has been raining here all morning.",
    "My neighbour is repainting her fence green.",
    "I am writing this from a rather noisy train.",
    "The cat has fallen asleep on the windowsill again.",
    "Unrelated, but the soup at lunch was very good.",
    "They say that the swallows came back early this spring.",
)


def evaluate_robustness(
    settings: ScoringSettings, model: Artifact, evaluation: Path, count: int, kinds: Sequence[Perturbation]
) -> None:
    """`evaluation` is the folder of the model's evaluation, and `count` the number of test problems to perturb."""
    _require_same_conditions(evaluation, settings.keyed_values() | {"adapter": model.digest})
    wanted = read_split(settings.corpus, "test")[:count]
    saved = {row["id"]: row for row in read_predictions(evaluation, "test")}
    problems = [problem for problem in wanted[: settings.problem_cap] if problem.id in saved]
    if not problems:
        raise StageError(f"{evaluation} has none of the test problems of {settings.corpus}.")
    clean = [saved[problem.id] for problem in problems]
    metric = primary_metric(clean)
    paths = {kind: predictions_path(settings.output_dir, "test", kind) for kind in kinds}

    with open_evaluator(settings, model) as evaluator:
        changed = {path: _changed(problems, kind, settings.seed, evaluator) for kind, path in paths.items()}
        more = len(wanted) / len(wanted[: settings.problem_cap])
        changed = {path: replace(each, uncapped=more * len(each.problems)) for path, each in changed.items()}
        fresh = evaluator.evaluate(changed)
        result: JsonObject = {"measure": metric, "perturbations": list(paths), "clean": split_metrics(clean)}
        print(f"clean: {metrics_line(result['clean'])}")
        for kind, path in paths.items():
            rows = list({row["id"]: row for row in (*clean, *fresh[path])}.values())
            evaluator.require_scores(rows)
            write_jsonl(path, rows)
            drop = paired_gain(rows, clean, metric)
            result[kind] = split_metrics(rows) | {"note": truncation_note(rows, settings.reply_tokens)}
            result[kind] |= {"changed": len(fresh[path]), "drop": drop["gain"], "drop_interval": drop["interval"]}
            print(f"{kind}: drop {format_gain(drop)}, {metrics_line(result[kind])}")
        drops = [result[kind]["drop"] for kind in paths if result[kind]["drop"] is not None]
        evaluator.finish(result | {"worst_drop": max(drops, default=None)})


def _changed(problems: Sequence[Problem], kind: Perturbation, seed: int, evaluator: Evaluator) -> Evaluation:
    """Leaves out a prompt that comes out as it was, since it keeps its clean reply."""
    opening = evaluator.env.start if evaluator.env else lambda problem: problem.messages
    return Evaluation([new for old in problems if opening(new := perturbed(old, kind, seed)) != opening(old)])


def _require_same_conditions(evaluation: Path, recipe: JsonObject) -> None:
    theirs = read_evaluation(evaluation)["recipe"]
    for name in ("adapter", *CONDITIONS):
        if theirs[name] != recipe[name]:
            raise StageError(
                f"the evaluation in {evaluation} has another {name}, so a drop from it would mean nothing. "
                "Give both the same: launch the sweep again with these settings."
            )


def perturbed(problem: Problem, kind: Perturbation, seed: int) -> Problem:
    """The problem with its last user message changed in a way that keeps the answer, and every number."""
    messages = list(problem.messages)
    for place, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            draw = random.Random(f"{seed}/{kind}/{problem.id}")
            hidden, keys = _hide_keys(message["content"], problem)
            messages[place] = message | {"content": _CHANGES[kind](hidden, draw).translate(keys)}
            break
    return replace(problem, messages=messages)


def _hide_keys(text: str, problem: Problem) -> tuple[str, dict[int, str]]:
    """Swaps what an agent must look up, such as an id or a name in a demonstrated call, for one sign each."""
    if not runs_tools(problem.messages):
        return text, {}
    calls = (typed_call(call)["function"] for turn in problem.demonstration for call in turn.get("tool_calls", ()))
    named = {value for call in calls for value in call["arguments"].values() if isinstance(value, str) and value}
    keys: dict[int, str] = {}

    def sign(key: re.Match[str]) -> str:
        keys[code := _PRIVATE_SIGNS + len(keys)] = key[0]
        return chr(code)

    alternatives = "|".join([*map(re.escape, sorted(named, key=len, reverse=True)), r"\S*[\d_@]\S*"])
    return re.sub(rf"(?<!\w)(?:{alternatives})(?!\w)", sign, text), keys


def _typos(text: str, draw: random.Random) -> str:
    """In some of the longer words, and at least one, an inner letter is swapped, dropped or doubled."""
    words = list(re.finditer(r"\b[^\W\d_]{4,}\b", text))
    chosen = draw.sample(words, max(1, round(_TYPO_SHARE * len(words)))) if words else []
    for word in sorted(chosen, key=lambda word: -word.start()):
        at = draw.randrange(word.start() + 1, word.end() - 2)
        one, other = text[at], text[at + 1]
        slips = [slip for slip in (other + one, other, one + one + other) if slip != one + other]
        text = text[:at] + draw.choice(slips) + text[at + 2 :]
    return text


def _case(text: str, draw: random.Random) -> str:
    return draw.choice([cased for cased in (text.upper(), text.lower(), text.title()) if cased != text] or [text])


def _spacing(text: str, draw: random.Random) -> str:
    return " " + re.sub(r"(?<!\d) | (?!\d)", lambda _: draw.choice([" ", " ", "  ", "   ", "\t"]), text) + " \n"


def _distraction(text: str, draw: random.Random) -> str:
    aside = draw.choice(_ASIDES)
    return draw.choice([f"{aside} {text}", f"{text} {aside}"])


_CHANGES: dict[Perturbation, Callable[[str, random.Random], str]] = {
    "typos": _typos,
    "case": _case,
    "spacing": _spacing,
    "distraction": _distraction,
}
