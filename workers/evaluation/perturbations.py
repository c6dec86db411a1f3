"""Changes to a prompt that should not change its answer. None touches a number."""

import random
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from workers.data.problem import Problem

Perturbation = Literal["typos", "case", "spacing", "distraction"]

_TYPO_SHARE = 0.15
_ASIDES = (
    "By the way, it has been raining here all morning.",
    "My neighbour is repainting her fence green.",
    "I am writing this from a rather noisy train.",
    "The cat has fallen asleep on the windowsill again.",
    "Unrelated, but the soup at lunch was very good.",
    "They say that the swallows came back early this spring.",
)


def perturbed(problem: Problem, kind: Perturbation, seed: int) -> Problem:
    """The problem with the last message of its user changed."""
    messages = list(problem.messages)
    for place, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            draw = random.Random(f"{seed}/{kind}/{problem.id}")
            messages[place] = message | {"content": _CHANGES[kind](message["content"], draw)}
            break
    return replace(problem, messages=messages)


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
