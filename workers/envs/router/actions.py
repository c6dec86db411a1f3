"""The router's protocol: the policy's actions, what a worker is asked, and what the policy is told of its reply."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

from workers.data.problem import Message, Problem
from workers.envs.answers import visible
from workers.envs.reading.markers import marked_answers
from workers.envs.router.settings import TAG, ProtocolSettings
from workers.envs.router.stand_ins import SPECIALISTS

_ACTION = re.compile(
    rf"(?:(?P<word>plan|finish)\b|(?:(?P<verify>verify):?\s*|call:?\s*)?(?P<tag>@{TAG}))[:.,]?(?=\s|$|(?<=:))(?P<text>.*)",
    re.IGNORECASE | re.DOTALL,
)
_FORM = "End with these lines:\nAnswer: your final answer alone\nConfidence: high or low"
_VERDICT_FORM = "Verdict: correct or incorrect, for the proposed answer"
_FIELD = re.compile(
    r"(?:^|(?<=[.;,] ))[ \t*#>-]*(?:final )?(answer|confidence|verdict)[ \t*]*:[ \t*]*\n?"
    r"(.*?)(?=[.;,]? \**(?:confidence|verdict)\**:|$)",
    re.IGNORECASE | re.MULTILINE,
)
_VERDICTS = {"correct": True, "incorrect": False}
_LONGEST_ANSWER = 500
_SHARE_OF_EACH_EXTRA = 0.25


@dataclass(frozen=True)
class Step:
    action: Literal["plan", "call", "verify", "finish", "invalid"]
    tag: str | None = None
    text: str = ""
    """What the policy wrote after the action."""
    answer: str | None = None
    """Of a call, the worker's. Of a verification, the one that was checked. Of a finish, the final one."""
    confidence: str | None = None
    verdict: bool | None = None
    error: str | None = None
    """Why the call to the worker failed."""


def read_action(reply: str, tags: Collection[str], earlier: Sequence[Step]) -> Step:
    if not (match := _ACTION.match(visible(reply))):
        return Step("invalid")
    word, tag, text = (match["word"] or "").lower(), (match["tag"] or "").lower(), match["text"].strip()
    latest = next((step.answer for step in reversed(earlier) if step.action == "call" and step.answer), None)
    if word == "plan":
        return Step("plan", text=text)
    if word == "finish":
        return Step("finish", answer=text or latest)
    if tag not in tags:
        return Step("invalid")
    if match["verify"]:
        return Step("verify", tag, text, latest) if latest else Step("invalid")
    return Step("call", tag, text)


def steps_of(conversation: Sequence[Message]) -> list[Step]:
    """The router keeps no state: each of its messages carries the step that it answers."""
    return [Step(**message["step"]) for message in conversation if message["role"] == "user" and "step" in message]


def opening(protocol: ProtocolSettings, problem: Problem) -> list[Message]:
    """The task's own system message is for the workers: they do the answering."""
    known = {name: worker.about for name, worker in (protocol.endpoints or {}).items()}
    team = known or dict.fromkeys(specialist.field for specialist in SPECIALISTS)
    names = ", ".join(f"@{name}" + (f" ({about})" if about else "") for name, about in team.items())
    system = (
        f"Workers: {names}. Each turn, write one of: plan TEXT, @worker to ask it, "
        "verify @worker to check the last answer, finish to give it."
    )
    return [{"role": "system", "content": system}, *(m for m in problem.messages if m["role"] != "system")]


def request(problem: Problem, step: Step) -> list[Message]:
    *earlier, question = problem.messages
    parts = [question["content"], step.text, _FORM]
    if step.action == "verify":
        parts[2:] = [f"Proposed answer: {step.answer}", f"Check it. {_FORM}\n{_VERDICT_FORM}"]
    return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def read_reply(step: Step, text: str) -> tuple[Step, str]:
    """The step with what the worker said, and the rest of its reply."""
    text = visible(text)
    fields = {name.lower(): value.strip(" \t\r*") for name, value in _FIELD.findall(text)}
    rest = " ".join(_FIELD.sub("", text).split())
    confidence, verdict = (re.split(r"\W", fields.get(name, "").lower())[0] for name in ("confidence", "verdict"))
    step = replace(step, confidence=confidence if confidence in ("high", "low") else None)
    if step.action == "verify":
        return replace(step, verdict=_VERDICTS.get(verdict)), rest
    answer = fields.get("answer") or next(iter(marked_answers(text)), "").strip() or rest[-_LONGEST_ANSWER:]
    return (replace(step, answer=answer[:_LONGEST_ANSWER]) if answer else replace(step, error="empty reply")), rest


def observation(step: Step, reasoning: str = "") -> Message:
    if step.error:
        text = f"{step.tag} failed: {step.error}"
    elif step.action == "verify":
        text = f"{step.tag}: " + {True: "correct", False: "incorrect", None: "no verdict"}[step.verdict]
    elif step.action == "call":
        text = f"{step.tag}: {step.answer}" + (f" ({step.confidence} confidence)" if step.confidence else "")
    else:
        text = "Go on." if step.action == "plan" else "That is no action, or there is no answer to verify."
    return {"role": "user", "content": f"{reasoning}\n{text}".lstrip(), "step": asdict(step)}


def last_observation(step: Step) -> Message:
    """For a last step that does not finish. No worker is paid for an answer that nobody would read."""
    return {"role": "user", "content": "No steps are left.", "step": asdict(replace(step, answer=None))}


def random_actions(tags: Sequence[str], max_steps: int, draw: random.Random) -> list[str]:
    """It shows every action, and never looks at the question or a reply: whom to ask is left for RL to learn."""
    actions = [draw.choice(tags)]
    for extra in ("call", "verify", "plan"):
        if draw.random() < _SHARE_OF_EACH_EXTRA and len(actions) + 1 < max_steps:
            if extra == "plan":
                actions.insert(0, f"plan ask {actions[0]}")
            else:
                actions.append(("verify " if extra == "verify" else "") + draw.choice(tags))
    return [*actions, "finish"]
