"""Score saved replies with a reward, with no model. Each row has a `reply`, and any of `prompt`, `answer` and more."""

import json
import sys
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any

import yaml
from pydantic import Field, ValidationError, field_validator

from workers.data.settings import Source
from workers.envs.env import Reward
from workers.envs.load import load_env
from workers.envs.saved_replies import read_replies
from workers.envs.settings import EnvSettings
from workers.stage.command import BadSettings, Complaint, main
from workers.stage.errors import StageError
from workers.stage.settings import Options


class Settings(Options):
    replies: str
    """A file, folder or glob, in any format that a task's data may have."""
    reward: Any
    """As task.reward: a rule, file.py:name, or a rubric in YAML or JSON."""
    reward_args: Any = Field(default_factory=dict)
    """As task.reward_args, such as '{ignore_case: true}'."""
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
        scoring = EnvSettings(**settings.model_dump(include={"reward", "reward_args", "check"}))
        source = Source(path=settings.replies, **settings.model_dump(include={"encoding", "delimiter", "sheet"}))
    except ValidationError as error:
        faults = [(".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")) for e in error.errors()]
        raise BadSettings([Complaint(*fault) for fault in faults]) from None

    with redirect_stdout(sys.stderr):  # Readers and the user's code may print, and the output is for programs too.
        rows, env = read_replies(source), load_env(scoring)
        outcomes = env.step_all([(problem, [*env.start(problem), reply]) for problem, reply in rows])
    unfinished = Reward(None, error="the environment asks for another turn, and a row has one reply")
    rewards = [outcome if isinstance(outcome, Reward) else unfinished for outcome in outcomes]

    for number, ((_, reply), reward) in enumerate(zip(rows, rewards, strict=True), 1):
        if settings.json_:
            fields = {name: getattr(reward, name) for name in ("correct", "valid", "parts", "error")}
            print(json.dumps({"reward": reward.value, **fields}))
        else:
            print(_line(number, reply["content"], reward))
    values = [reward.value for reward in rewards if reward.value is not None]
    if not values:
        raise StageError(f"none of {len(rows)} replies could be scored. {rows[0][0].id}: {rewards[0].error}")
    verdicts = [reward.correct for reward in rewards if reward.correct is not None]
    summary = f"{len(rows)} replies: mean reward {fmean(values):.4g}, {len(rows) - len(values)} unscored"
    summary += f", {sum(verdicts)} of {len(verdicts)} correct" if verdicts else ""
    print(summary, file=sys.stderr if settings.json_ else sys.stdout)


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
