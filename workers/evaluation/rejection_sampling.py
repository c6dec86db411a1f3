"""Makes SFT rows of those replies of the base model that the reward calls right."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workers.chat.offering import RUNS_TOOLS, runs_tools
from workers.data.formats import TEMPLATE_FIELDS
from workers.data.problem import Problem, read_split
from workers.evaluation.evaluator import Evaluation, open_evaluator
from workers.evaluation.predictions import Prediction
from workers.evaluation.settings import RejectionSamplingSettings
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, result_if_any, write_jsonl

# Why a reply is no demonstration: in words, and what to type when that is true of most.
_REJECTIONS = {
    "too_long": ("did not fit max_length", "Raise own_demonstrations.max_length"),
    "truncated": ("were cut off", "Raise own_demonstrations.max_tokens"),
    "unscored": ("could not be scored", "Mend the reward"),
    "wrong": ("were not right", "Raise own_demonstrations.samples or corpus.sft_rows"),
    "disputed": ("earned enough but failed the task's check", "To trust the reward, set task.check=reward"),
    "low_reward": ("earned too little", "Set a lower own_demonstrations.min_reward"),
    "invalid": ("lacked the task's form", "Describe the form in task.system"),
}


def sample_demonstrations(settings: RejectionSamplingSettings) -> None:
    path, samples = settings.output_dir / "samples.jsonl", settings.samples
    wanted = _sft_problems(settings.corpus)[: settings.problems]
    problems = wanted[: settings.problem_cap]
    with open_evaluator(settings, model=None) as evaluator:
        replies = evaluator.evaluate({path: Evaluation(problems, samples, settings.temperature, uncapped=len(wanted))})[
            path
        ]
        write_jsonl(path, replies)
        groups = [replies[start : start + samples] for start in range(0, len(replies), samples)]
        kept = [_accepted(problem, group, settings) for problem, group in zip(problems, groups, strict=True)]
        rows = [row for own in kept for row in own]
        metrics = _metrics(replies, kept, settings.min_reward)
        if not rows and not settings.dry_run:
            if "unscored" in metrics["rejected"]:
                evaluator.cache.remove()  # What failed the reward may have passed by the next attempt.
            raise StageError(_none_right(metrics, replies))
        if not rows:
            rows = _placeholders(problems, groups)
            metrics["highlights"].append(
                f"So that this short run still tries SFT, it gets {len(rows)} placeholder rows: given demonstrations, "
                "or else rejected replies. A full run would stop here"
            )
        print(*metrics["highlights"], sep="\n", flush=True)
        write_jsonl(settings.output_dir / "sft.jsonl", map(Problem.as_row, rows))
        evaluator.finish(metrics | {"placeholders": len(rows) - metrics["rows"]}, shortened=len(problems) < len(wanted))


def _sft_problems(corpus: Path) -> list[Problem]:
    problems = read_split(corpus, "sft")
    about = corpus / "training.json"  # The first release has no such file.
    if not (json.loads(about.read_bytes()) if about.exists() else result_if_any(corpus)).get("disjoint"):
        # Such a corpus gives rows with no demonstration to RL alone, which comes to these last.
        spare = reversed(read_split(corpus, "rl"))
        problems += [row for row in spare if all(turn["role"] != "assistant" for turn in row.demonstration)]
    if not problems:
        raise StageError("the corpus has no problems for SFT. Give the task more training rows.")
    return list({problem.id: problem for problem in problems}.values())


def _rejection(reply: Prediction, min_reward: float | None) -> str | None:
    for reason in ("too_long", "truncated"):
        if reply[reason]:
            return reason
    if reply["stop_reason"] != "stop":
        return "wrong"
    if (reward := reply["reward"]) is None:
        return "unscored"
    paid = reward >= (1 if min_reward is None else min_reward)
    if reply["correct"] is False:
        return "disputed" if paid else "wrong"
    # The check may pass what the reward punishes, such as the right answer in the wrong form.
    if not (paid or (min_reward is None and reply["correct"] and reward > 0)):
        return "low_reward"
    return None if reply["valid"] else "invalid"


def _accepted(problem: Problem, group: Sequence[Prediction], settings: RejectionSamplingSettings) -> list[Problem]:
    right = [reply for reply in group if not _rejection(reply, settings.min_reward)]
    rows = [_demonstrated(problem, reply) for reply in sorted(right, key=lambda reply: -(reply["reward"] or 0))]
    distinct = {json.dumps([row.messages, row.demonstration]): row for row in rows}
    return list(distinct.values())[: settings.rows_per_problem]


def _demonstrated(problem: Problem, reply: Prediction) -> Problem:
    """The episode as the environment opened and played it, without the state that it keeps in messages."""
    played = reply["conversation"]
    first = next(at for at, turn in enumerate(played) if "token_ids" in turn)
    kept = ("role", "content", *TEMPLATE_FIELDS, RUNS_TOOLS)
    turns = [{name: turn[name] for name in kept if name in turn} for turn in played]
    # An agent that recovered from a failed call should learn the recovery, and not the call.
    for at in range(first, len(played)) if runs_tools(played) else ():
        if "failure" in played[at]:
            next(turn for turn in reversed(turns[:at]) if turn["role"] == "assistant")["loss"] = False
    return replace(problem, messages=turns[:first], demonstration=turns[first:])


def _placeholders(problems: Sequence[Problem], groups: Sequence[Sequence[Prediction]]) -> list[Problem]:
    return [
        problem if problem.demonstration else _demonstrated(problem, group[0])
        for problem, group in zip(problems, groups, strict=True)
        if problem.demonstration or group[0]["reply"] is not None
    ]


def _metrics(replies: Sequence[Prediction], kept: Sequence[Sequence[Problem]], min_reward: float | None) -> JsonObject:
    rejected = Counter(reason for reply in replies if (reason := _rejection(reply, min_reward)))
    right, rows, solved = len(replies) - rejected.total(), sum(map(len, kept)), sum(map(bool, kept))
    reasons = "".join(f", {count:,} {_REJECTIONS[reason][0]}" for reason, count in rejected.most_common())
    summary = (
        f"Kept {rows:,} of the starting model's replies as SFT rows, from {solved:,} of the {len(kept):,} problems "
        f"tried. Of {len(replies):,} replies, {right:,} were right{reasons}"
    )
    counts = {"problems": len(kept), "solved": solved, "replies": len(replies), "right": right, "rows": rows}
    return counts | {"rejected": dict(rejected.most_common()), "highlights": [summary]}


def _none_right(metrics: JsonObject, replies: Sequence[Prediction]) -> str:
    commonest = next(iter(metrics["rejected"]))
    advice = _REJECTIONS[commonest][1]
    if commonest == "unscored":
        advice += f" ({next(reply['error'] for reply in replies if _rejection(reply, None) == 'unscored')})"
    elif commonest == "low_reward":
        advice += f" (the best reply earned {max(r['reward'] for r in replies if r['reward'] is not None):.3g})"
    return (
        f"SFT has nothing to imitate. {metrics['highlights'][0]}. {advice}, or set sft.demonstrations=given, "
        "or go straight to RL with sft.epochs=0. The replies are in this stage's samples.jsonl."
    )
