"""Rejection sampling: the starting model replies to SFT's problems, and its right replies become the SFT rows."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt, field_validator

from workers.data.chats import TEMPLATE_FIELDS
from workers.data.problem import Problem, read_split
from workers.envs.settings import EnvSettings
from workers.evaluation.predictions import Row
from workers.evaluation.settings import ScoringSettings
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import result_if_any, write_jsonl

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


class Settings(ScoringSettings):
    env: EnvSettings
    """How replies are scored, as JSON."""
    problems: PositiveInt | None = None
    """How many problems to try. Unset, all of SFT's."""
    samples: PositiveInt = 4
    """Replies to each problem."""
    temperature: PositiveFloat = 0.7
    """The temperature of the replies."""
    rows_per_problem: PositiveInt | None = None
    """Keep only so many of a problem's right replies, the best paid. Unset, all that differ."""
    min_reward: float | None = None
    """What a kept reply must earn. Unset, 1 for a reply that nothing judged, and over 0 for one that is right."""
    dry_run: bool = False
    """If no reply is right, give SFT other rows and say so, where the default is to fail."""

    @field_validator("env")
    @classmethod
    def _can_judge(cls, env: EnvSettings) -> EnvSettings:
        if env.reward is None:
            raise ValueError(
                "sft.demonstrations=own needs a reward to tell right replies, and the task has none. "
                "Set task.reward, or sft.demonstrations=given"
            )
        if plugin := env.plugin:
            raise ValueError(
                f"sft.demonstrations=own cannot serve the {plugin.name}, whose actions the starting model has yet to "
                "learn. Set sft.demonstrations=given"
            )
        return env


def run(settings: Settings) -> None:
    problems = _problems(settings)

    from workers.evaluation.examiner import Exam, examining

    path = settings.output_dir / "samples.jsonl"
    with examining(settings, adapter=None) as examiner:
        replies = examiner.give({path: Exam(problems, settings.samples, settings.temperature)})[path]
        write_jsonl(path, replies)
        groups = [replies[start : start + settings.samples] for start in range(0, len(replies), settings.samples)]
        kept = [_kept(problem, group, settings) for problem, group in zip(problems, groups, strict=True)]
        rows = [row for own in kept for row in own]
        figures = _figures(replies, kept, settings)
        if not rows and not settings.dry_run:
            if "unscored" in figures["rejected"]:
                examiner.forget()  # What failed the reward may have passed by the next attempt.
            raise StageError(_none_right(figures, replies))
        if not rows:
            rows = _placeholders(problems, groups)
            figures["highlights"].append(
                f"So that this short run still tries SFT, it gets {len(rows)} placeholder rows: given demonstrations, "
                "or else rejected replies. A full run would stop here"
            )
        print(*figures["highlights"], sep="\n", flush=True)
        write_jsonl(settings.output_dir / "sft.jsonl", map(vars, rows))
        examiner.finish(figures | {"placeholders": len(rows) - figures["rows"]})


def _problems(settings: Settings) -> list[Problem]:
    problems = read_split(settings.corpus, "sft")
    if not result_if_any(settings.corpus).get("disjoint"):
        # Such a corpus gives rows with no demonstration to RL alone, which comes to these last.
        spare = reversed(read_split(settings.corpus, "rl"))
        problems += [row for row in spare if all(turn["role"] != "assistant" for turn in row.demonstration)]
    if not problems:
        raise StageError("the corpus has no problems for SFT. Give the task more training rows.")
    return list({problem.id: problem for problem in problems}.values())[: settings.problems][: settings.problem_cap]


def _rejection(reply: Row, min_reward: float | None) -> str | None:
    for reason in ("too_long", "truncated"):
        if reply[reason]:
            return reason
    ended = reply["stop_reason"] == "stop"
    if ended and reply["reward"] is None:
        return "unscored"
    if not ended:
        return "wrong"
    paid = reply["reward"] >= (1 if min_reward is None else min_reward)
    if reply["correct"] is False:
        return "disputed" if paid else "wrong"
    # The check may pass what the reward punishes, such as the right answer in the wrong form.
    if not (paid or (min_reward is None and reply["correct"] and reply["reward"] > 0)):
        return "low_reward"
    return None if reply["valid"] else "invalid"


def _kept(problem: Problem, group: Sequence[Row], settings: Settings) -> list[Problem]:
    right = [reply for reply in group if not _rejection(reply, settings.min_reward)]
    rows = [_demonstrated(problem, reply) for reply in sorted(right, key=lambda reply: -reply["reward"])]
    distinct = {json.dumps([row.messages, row.demonstration]): row for row in rows}
    return list(distinct.values())[: settings.rows_per_problem]


def _demonstrated(problem: Problem, reply: Row) -> Problem:
    """The episode as the environment opened and played it, without the state that it keeps in messages."""
    played = reply["conversation"]
    first = next(at for at, turn in enumerate(played) if "token_ids" in turn)
    turns = [{name: turn[name] for name in ("role", "content", *TEMPLATE_FIELDS) if name in turn} for turn in played]
    return replace(problem, messages=turns[:first], demonstration=turns[first:])


def _placeholders(problems: Sequence[Problem], groups: Sequence[Sequence[Row]]) -> list[Problem]:
    return [
        problem if problem.demonstration else _demonstrated(problem, group[0])
        for problem, group in zip(problems, groups, strict=True)
        if problem.demonstration or group[0]["reply"] is not None
    ]


def _figures(replies: Sequence[Row], kept: Sequence[Sequence[Problem]], settings: Settings) -> dict[str, Any]:
    rejected = Counter(reason for reply in replies if (reason := _rejection(reply, settings.min_reward)))
    right, rows, solved = len(replies) - rejected.total(), sum(map(len, kept)), sum(map(bool, kept))
    reasons = "".join(f", {count:,} {_REJECTIONS[reason][0]}" for reason, count in rejected.most_common())
    told = (
        f"Kept {rows:,} of the starting model's replies as SFT rows, from {solved:,} of the {len(kept):,} problems "
        f"tried. Of {len(replies):,} replies, {right:,} were right{reasons}"
    )
    counts = {"problems": len(kept), "solved": solved, "replies": len(replies), "right": right, "rows": rows}
    return counts | {"rejected": dict(rejected.most_common()), "highlights": [told]}


def _none_right(figures: dict[str, Any], replies: Sequence[Row]) -> str:
    commonest = next(iter(figures["rejected"]))
    advice = _REJECTIONS[commonest][1]
    if commonest == "unscored":
        advice += f" ({next(reply['error'] for reply in replies if _rejection(reply, None) == 'unscored')})"
    elif commonest == "low_reward":
        advice += f" (the best reply earned {max(r['reward'] for r in replies if r['reward'] is not None):.3g})"
    return (
        f"SFT has nothing to imitate. {figures['highlights'][0]}. {advice}, or set sft.demonstrations=given, "
        "or go straight to RL with sft.epochs=0. The replies are in this stage's samples.jsonl."
    )


if __name__ == "__main__":
    main(Settings, run, __doc__)
