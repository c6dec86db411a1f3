"""Tries a reward on the right reply and on an empty one, before any model is loaded.

The user's functions are tried in a process of their own, which ends before it would open a connection or write a
file: whatever they count, log or pay for is as it would be without the probe.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from workers.data.problem import Message, Problem
from workers.envs.env import Reward
from workers.envs.judge.settings import JUDGE
from workers.envs.load import load_env
from workers.envs.reading.numbers import use_decimal_commas
from workers.envs.settings import RULES, EnvSettings
from workers.envs.user_env import GuardedEnv
from workers.stage.errors import StageError

_PROBLEMS = 16
_SECONDS = 60
# A reward may insist on one of these, and the data's answer is bare.
_FORMS = ("{}", "#### {}", "\\boxed{{{}}}", "<think>\nSo.\n</think>\n<answer>{}</answer>", "Answer: {}")


def reward_alerts(settings: EnvSettings, problems: Sequence[Problem], name: str = "the reward") -> list[str]:
    """Sentences for a result's `alerts`, which are also logged. Plug-ins and judges are left out: they cost money."""
    usable = [problem for problem in problems if problem.messages and _right_replies(problem)]
    chosen = usable[:: max(1, len(usable) // _PROBLEMS)][:_PROBLEMS]
    if not settings.reward or not chosen or settings.has_sessions:  # Its rewards may read what was played.
        return []
    weights = settings.weights()
    parts = {key: part.model_dump() | {"weight": weights[key]} for key, part in settings.reward.items()}
    # What the rest pays an empty reply says nothing without the judge. Whether its rules can score still does.
    is_whole = not any(part["use"] == JUDGE and part["weight"] for part in parts.values())
    parts = {key: part for key, part in parts.items() if part["use"] in RULES or (is_whole and part["use"] != JUDGE)}
    if not parts:
        return []
    task = EnvSettings.model_validate({"reward": parts, "check": "reward"})
    built_in = all(part["use"] in RULES for part in parts.values())
    faults = _faults(task, chosen, built_in, is_whole) if built_in else _faults_in_a_process(task, chosen, name)
    is_numeric = any(part["use"] == "numeric" for part in parts.values())
    if is_numeric and use_decimal_commas([problem.answer or "" for problem in usable]):
        faults.append("misreads decimal commas, which the answers seem to have. Write points, or set task.reward=exact")
    alerts = [f"{name} {fault}" for fault in faults]
    for alert in alerts:
        print(f"ALERT: {alert}", flush=True)
    return alerts


def _faults(task: EnvSettings, problems: Sequence[Problem], built_in: bool, is_whole: bool = True) -> list[str]:
    env = load_env(task)
    if isinstance(env, GuardedEnv):  # Its episodes may have turns, and effects outside this process.
        return []
    pairs, errors = [], []
    for problem in problems:
        replies = [{"role": "assistant", "content": ""}, *_right_replies(problem)]
        rewards = env.step_all([(problem, [*problem.messages, reply]) for reply in replies])
        empty, *right = (reward for reward in rewards if isinstance(reward, Reward))
        if not (values := [reward.value for reward in right if reward.value is not None]):
            errors.append(right[0].error)
        elif empty.value is not None and is_whole:
            pairs.append((empty.value, max(values)))
    faults = []
    if len(level := [pair for pair in pairs if pair[0] >= pair[1]]) > len(pairs) / 2:
        nothing, gold = map(fmean, zip(*level, strict=True))
        faults.append(
            f"pays an empty reply as much as the gold one on {len(level)} of {len(pairs)} problems tried "
            f"({nothing:.3g} against {gold:.3g}). Try it on some replies: python -m workers.score --help"
        )
    # The user's code may need what only a sampled reply has, such as its tokens.
    if built_in and errors:
        faults.append(f"cannot score {len(errors)} of {len(problems)} problems tried. {errors[0]}")
    return faults


def _right_replies(problem: Problem) -> list[Message]:
    shown = [turn for turn in problem.demonstration if turn["role"] == "assistant"][:1]
    worded = [form.format(problem.answer) for form in _FORMS] if problem.answer else []
    return [*shown, *({"role": "assistant", "content": text} for text in worded)]


def _faults_in_a_process(task: EnvSettings, problems: Sequence[Problem], name: str) -> list[str]:
    request = json.dumps([task.model_dump(mode="json"), [problem.as_row() for problem in problems]])
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            done = subprocess.run(
                [sys.executable, "-B", "-m", __name__],
                input=request,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": scratch},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS,
            )
    except subprocess.TimeoutExpired:
        why = f"it takes over {_SECONDS} s"
    else:
        if done.returncode == 0 and done.stdout:
            return list(json.loads(done.stdout))
        why = done.stderr.strip().rpartition("\n")[2] or f"it ended with code {done.returncode}"
    print(f"Not trying {name} on an empty reply: {why}", flush=True)
    return []


def _leave_before_an_effect(event: str, args: tuple[Any, ...]) -> None:
    """Not by an exception, which the reward might catch and turn into a 0."""
    if event == "socket.getaddrinfo" or (event == "socket.connect" and args[0].family != socket.AF_UNIX):
        why = "it calls a server"
    elif event == "open" and not isinstance(args[0], int) and args[2] & (os.O_WRONLY | os.O_RDWR):
        if (path := os.fsdecode(args[0])).startswith((os.environ["TMPDIR"], "/dev/")):
            return
        why = f"it writes to {path}"
    elif event == "sqlite3.connect" and args[0] != ":memory:":
        why = "it opens a database"
    else:
        return
    print(f"\n{why}", file=sys.stderr, flush=True)
    os._exit(1)


def _main() -> None:
    task, problems = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # The user's code may print.
        sys.addaudithook(_leave_before_an_effect)
        try:
            json.dump(_faults(EnvSettings(**task), [Problem(**row) for row in problems], built_in=False), answer)
        except StageError as error:
            sys.exit(str(error))
    os._exit(0)  # without waiting for the user's threads


if __name__ == "__main__":
    _main()
