"""Score saved replies with a reward, with no model. Each row has a `reply`, and any of `prompt`, `answer` and more."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from pydantic import Field, PositiveInt, ValidationError, field_validator

from workers.data.cells import parsed
from workers.data.problem import Message, Problem
from workers.data.settings import Source
from workers.envs.env import Reward
from workers.envs.episode_settings import ENVIRONMENT
from workers.envs.load import load_env
from workers.envs.registry import Resources, ResourceSettings
from workers.envs.saved_replies import read_replies
from workers.envs.settings import EnvSettings, RewardSettings
from workers.stage.command import BadSettings, Complaint, main
from workers.stage.errors import StageError


class Settings(ResourceSettings):
    replies: str
    """A file, folder or glob, in any format that a task's data may have."""
    reward: Any
    """As task.reward: a rule, judge, file.py:name, or a rubric in YAML or JSON."""
    reward_args: Any = Field(default_factory=dict)
    """As task.reward_args, such as '{ignore_case: true}'."""
    reward_concurrency: PositiveInt | None = None
    """As task.reward_concurrency: how many calls of an async function may overlap."""
    check: Any = None
    """As task.check: what decides `correct`."""
    encoding: str | None = None
    """The file's encoding, if it is guessed wrongly."""
    delimiter: str | None = None
    """A table's delimiter, if it is guessed wrongly."""
    sheet: str | None = None
    """The sheet of a workbook."""
    json_: bool = False
    """Print a JSON line for each row."""
    output_dir: Path | None = None
    """Where a judge's calls and verdicts are kept, so that another run does not pay for them again."""

    @field_validator("reward", "reward_args", "check")
    @classmethod
    def _as_in_a_config(cls, value: Any) -> Any:
        if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
            return value
        try:
            return json.loads(value)  # first, since YAML takes 1e-3 for text
        except ValueError:
            pass
        try:
            return yaml.safe_load(value)
        except yaml.YAMLError as error:
            raise ValueError(f"is neither JSON nor YAML: {' '.join(str(error).split())}") from None


def run(settings: Settings) -> None:
    try:
        scoring = _scoring(settings)
        source = Source(path=settings.replies, **settings.model_dump(include={"encoding", "delimiter", "sheet"}))
    except ValidationError as error:
        faults = [(".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")) for e in error.errors()]
        raise BadSettings([Complaint(*fault) for fault in faults]) from None

    # Readers and the user's code may print, and the output is for programs too.
    with redirect_stdout(sys.stderr), _resources(settings) as resources:
        rows, env = read_replies(source), load_env(scoring, resources)
        chats = [[*env.start(problem), reply] for problem, reply in rows]
        if scoring.judges:
            chats = [_as_played(problem, chat) for (problem, _), chat in zip(rows, chats, strict=True)]
            if bare := sum(not any(message.get("content") for message in chat[:-1]) for chat in chats):
                print(f"{bare} of {len(rows)} rows have no `prompt` or `conversation`, so the judge sees none")
        outcomes = env.step_all([(problem, chat) for (problem, _), chat in zip(rows, chats, strict=True)])
        spending = f". {resources.spending()}" if resources.in_use else ""
    unfinished = Reward(None, error="the environment asks for another turn, and a row has one reply")
    rewards = [outcome if isinstance(outcome, Reward) else unfinished for outcome in outcomes]

    for number, ((_, reply), reward) in enumerate(zip(rows, rewards, strict=True), 1):
        if settings.json_:
            fields = {name: getattr(reward, name) for name in ("correct", "valid", "parts", "error")}
            print(json.dumps({"reward": reward.value, **fields}))
        else:
            print(_line(number, reply["content"], reward))
    if left := sum(Resources.aborted(reward.error) for reward in rewards):
        kept = "what is done is kept" if settings.output_dir else "with --output-dir, what is done would be kept"
        raise StageError(f"{left} of {len(rows)} replies are left{spending}. Raise the limit and run it again: {kept}")
    values = [reward.value for reward in rewards if reward.value is not None]
    if not values:
        raise StageError(f"none of {len(rows)} replies could be scored. {rows[0][0].id}: {rewards[0].error}")
    verdicts = [reward.correct for reward in rewards if reward.correct is not None]
    summary = f"{len(rows)} replies: mean reward {fmean(values):.4g}, {len(rows) - len(values)} unscored"
    summary += f", {sum(verdicts)} of {len(verdicts)} correct" if verdicts else ""
    print(summary + spending, file=sys.stderr if settings.json_ else sys.stdout)


def _scoring(settings: Settings) -> EnvSettings:
    given = settings.model_dump(include={"reward", "reward_args", "reward_concurrency", "check"})
    alone = RewardSettings(**given)
    if ENVIRONMENT in (part.use for part in (*(alone.reward or {}).values(), alone.check) if part):
        why = f"{ENVIRONMENT} is earned by playing an episode, so it cannot score saved replies. Leave that part out"
        raise BadSettings([Complaint("reward", why)])
    if not alone.judges and (
        unused := sorted(settings.model_fields_set & {*ResourceSettings.model_fields, "output_dir"})
    ):
        raise BadSettings([Complaint(unused[0], "is for a judge, and the reward has none")])
    try:
        settings.require_prices(alone.unpriced_judges)
    except ValueError as error:
        raise BadSettings([Complaint(None, str(error))]) from None
    return EnvSettings(**given)


@contextmanager
def _resources(settings: Settings) -> Iterator[Resources]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        settings.open_resources(settings.output_dir or Path(scratch), writes_metrics=False) as resources,
    ):
        yield resources


def _as_played(problem: Problem, chat: list[Message]) -> list[Message]:
    """A row of an evaluation's predictions has its whole `conversation`, whose last reply the row's own stands for."""
    if not (played := parsed(problem.info.get("conversation"))):
        return chat
    if not isinstance(played, list) or not all(isinstance(each, dict) and "role" in each for each in played):
        raise StageError(f"{problem.id}: its `conversation` is no list of messages with a role, as a judge needs")
    replies = [at for at, message in enumerate(played) if message["role"] == "assistant"]
    # If it ends with the user's message, the row's reply answers that.
    is_played = replies and ("token_ids" in played[replies[-1]] or replies[-1] == len(played) - 1)
    return [*played[: replies[-1]], played[replies[-1]] | chat[-1]] if is_played else [*played, chat[-1]]


def _line(number: int, reply: str, reward: Reward) -> str:
    value = "unscored" if reward.value is None else f"{reward.value:.4g}"
    verdict = {True: "correct", False: "wrong", None: ""}[reward.correct]
    parts = [f"{name}={part:.4g}" for name, part in reward.parts.items()] if len(reward.parts) > 1 else []
    ending = reply if len(reply) <= 60 else "..." + reply[-57:]
    return "  ".join(
        [f"{number:>4}  reward {value:<8} {verdict:<7}", repr(ending), *parts, reward.error or ""]
    ).rstrip()


if __name__ == "__main__":
    main(Settings, run, __doc__)
