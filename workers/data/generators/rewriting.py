"""Padded office notes, to be rewritten plainly. Held-out notes have other subjects, and some padding that is new."""

import random
from collections.abc import Iterator

from workers.data.generators import Role
from workers.data.problem import Problem

STATEMENTS = {
    "train": (
        "the {team} review moves to {day} at {hour}",
        "invoice {number} is due on {day}",
        "the {city} office closes for {count} days",
        "we shipped {count} laptops to {city}",
        "the {team} budget rises by {count} percent",
        "room {number} is not free on {day}",
        "our {city} supplier needs {count} more weeks",
        "the {team} team hired {count} people",
        "ticket {number} was closed on {day}",
        "the flight to {city} leaves at {hour}",
    ),
    "validation": (
        "order {number} arrives in {city} on {day}",
        "the {team} workshop has {count} seats left",
        "the lift is not running until {hour}",
        "we renewed {count} licences on {day}",
    ),
    "test": (
        "contract {number} ends on {day}",
        "the {city} warehouse opens at {hour}",
        "the {team} survey got {count} replies",
        "the backup did not finish on {day}",
    ),
}
SLOTS = {
    "team": ("sales", "design", "finance", "support", "legal", "research"),
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday"),
    "city": ("Lisbon", "Oslo", "Nairobi", "Denver", "Osaka", "Lima", "Perth"),
    "hour": ("9:00", "10:30", "11:15", "14:00", "16:45"),
    "count": range(2, 40),
    "number": range(100, 1000),
}
FORMS = {"prose": "one paragraph", "bullets": "a list of bullets"}
# Phrases that say nothing. The task adds them to plain notes, and its reward looks for them.
OPENINGS = (
    "it is important to note that",
    "please be advised that",
    "it is worth mentioning that",
    "as you may already be aware",
    "we would like to inform you that",
    "needless to say",
    "it should be pointed out that",
    "for what it is worth",
    "it goes without saying that",
    "we wanted to reach out to say that",
    "as a matter of fact",
    "kindly be reminded that",
)
CLOSINGS = (
    "going forward",
    "at the end of the day",
    "for all intents and purposes",
    "all things considered",
    "as it were",
    "in the grand scheme of things",
    "when all is said and done",
    "so to speak",
)
PADDING = (*OPENINGS, *CLOSINGS, "basically", "essentially", "at this point in time", "due to the fact that")


def generate(split: Role, rows: int, seed: int) -> Iterator[Problem]:
    draw = random.Random(f"rewriting {split} {seed}")
    openings, closings = (OPENINGS[:-3], CLOSINGS[:-2]) if split == "train" else (OPENINGS, CLOSINGS)
    for index in range(rows):
        facts = [
            statement.format(**{slot: draw.choice(values) for slot, values in SLOTS.items()})
            for statement in draw.sample(STATEMENTS[split], 2)
        ]
        padding = zip(draw.sample(openings, 2), draw.sample(closings, 2), strict=True)
        source = " ".join(_padded(fact, *phrases) for fact, phrases in zip(facts, padding, strict=True))
        form = draw.choice(list(FORMS))
        plain = [_sentence(fact) for fact in facts]
        max_words = len(" ".join(plain).split()) + 4
        request = f"Rewrite this note plainly, as {FORMS[form]} of at most {max_words} words. Keep every fact."
        rewrite = " ".join(plain) if form == "prose" else "\n".join(f"- {sentence}" for sentence in plain)
        yield Problem(
            id=f"{split}-{index}",
            messages=[{"role": "user", "content": f"{request}\n\n{source}"}],
            demonstration=[{"role": "assistant", "content": rewrite}],
            info={"source": source, "format": form, "max_words": max_words},
        )


def _padded(fact: str, opening: str, closing: str) -> str:
    return _sentence(f"{opening}{'' if opening.endswith('that') else ','} {fact}, {closing}")


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
