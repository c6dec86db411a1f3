"""Routing an online shop's support messages to the team that handles them.

Each split has sentence patterns of its own, so no held-out message is worded like a training one.
The words that fill the patterns are shared, as a shop's vocabulary would be.
"""

import random
from collections.abc import Iterator
from typing import Literal

from workers.data.problem import Problem

_WORDS = {
    "item": "lamp, jacket, kettle, backpack, monitor, blender, chair, camera, keyboard, tent, printer, watch",
    "day": "Monday, Tuesday, Friday, Sunday, last week, the weekend, March, June",
    "number": "20, 35, 50, 80, 120, 200, 500",
    "charge": "charge, fee, payment, debit, surcharge",
    "bill": "invoice, bill, receipt, statement",
    "parcel": "parcel, package, delivery, shipment, box",
    "courier": "courier, driver, carrier, postman",
    "give_back": "return, send back, exchange, swap, give back",
    "unfit": "too small, too big, the wrong colour, scratched, dented, not as pictured",
    "secret": "password, passcode, PIN, verification code, username",
    "sign_in": "log in, sign in, get into my account, authenticate",
    "software": "app, website, search page, basket page, menu",
    "fails": "crashes, freezes, hangs, goes blank, shows an error, glitches",
    "plan": "subscription, membership, plan, contract, auto-renewal",
    "end": "cancel, end, stop, terminate, quit",
    "deal": "quote, discount, bulk price, wholesale rate, trade offer",
    "firm": "company, school, hotel, office, clinic",
    "data": "personal data, personal details, browsing history, private information, records",
    "outsiders": "advertisers, third parties, data brokers, outside trackers",
}

# For each team: eight patterns for training, then four for validation and four for the test.
_PATTERNS = {
    "payment": """I don't recognise a {charge} on my card. | My {bill} shows the wrong total.
        | You took the same {charge} twice. | Please send the {bill} for my {item}. | Why the ${number} {charge}?
        | The tax on my {bill} looks too high. | My bank declined the {charge}. | I paid ${number} more than the {bill}.
        | What is this extra {charge} from {day}? | I can't make sense of the latest {bill}.
        | A second {charge} appeared for one {item}. | Could you correct the amount on the {bill}?
        | An unexpected ${number} {charge} hit my card. | The {bill} from {day} doesn't add up.
        | Explain the double {charge} for the {item}. | Our accountant needs a copy of that {bill}.""",
    "delivery": """My {parcel} has not arrived. | Where is the {parcel} with my {item}? | The {courier} never came.
        | Tracking for my {parcel} has not moved since {day}. | The {courier} left it at the wrong house.
        | When will the {courier} bring my {item}? | The {parcel} is late again. | Can you redirect my {parcel}?
        | Still no sign of the {parcel}. | I waited all day for the {courier}.
        | Has the {parcel} left your warehouse yet? | Your {courier} could not find my street.
        | I have been expecting a {parcel} since {day}. | It seems the {courier} lost my {item}.
        | Any idea what day the {parcel} gets here? | Nobody was home when the {courier} knocked.""",
    "returns": """I want to {give_back} the {item}. | The {item} is {unfit}. | How do I {give_back} a {item}?
        | This {item} is {unfit}, can I {give_back} it? | I need a label to {give_back} my {item}.
        | My new {item} turned out {unfit}. | Is it too late to {give_back} a gift? | Take it back, it's {unfit}.
        | May I {give_back} an unused {item}? | Sadly the {item} I got is {unfit}.
        | What are the steps to {give_back} something? | I unpacked the {item} and found it {unfit}.
        | I'd rather {give_back} this {item} than keep it. | You sold me a {item} that is {unfit}.
        | Tell me where to {give_back} the {item}. | Being {unfit}, the {item} is no use to me.""",
    "login": """I forgot my {secret}. | I can't {sign_in}. | My {secret} is not accepted. | How do I reset my {secret}?
        | I am locked out and unable to {sign_in}. | The email with my {secret} never came.
        | It won't let me {sign_in} on my new phone. | I need a new {secret} to {sign_in}.
        | I no longer remember the {secret}. | Every attempt to {sign_in} is refused.
        | It keeps saying my {secret} is wrong. | Help me {sign_in} again.
        | Is there a way to recover a lost {secret}? | Since {day} I have not managed to {sign_in}.
        | Too many tries with the {secret} blocked me. | What should I do to {sign_in} after a lockout?""",
    "bug": """The {software} {fails}. | Your {software} {fails} on photos. | The {software} will not load.
        | After the update the {software} {fails}. | Buttons on the {software} do nothing. | Chrome {fails} here.
        | The {software} is broken on my tablet. | It {fails} whenever I scroll.
        | Each time I open the {software} it {fails}. | Something is off with the {software} today.
        | Clicking on a {item} {fails} every time. | Half of the {software} does not display.
        | Since {day} the {software} just {fails}. | Nothing responds in the {software}.
        | Everything {fails} as soon as I type. | I zoom in and the whole {software} {fails}.""",
    "cancel": """I want to {end} my {plan}. | Please {end} the {plan} today. | How do I {end} my {plan}?
        | I no longer need the {plan}. | Do not extend my {plan}. | I'm leaving, so {end} everything.
        | Take me off the monthly {plan}. | Can I {end} before the next term?
        | I have decided to {end} our {plan}. | This {plan} is not for me any more.
        | What notice do you need to {end} a {plan}? | Let my {plan} run out.
        | Consider this my request to {end} the {plan}. | I'm done with this {plan}.
        | We are moving abroad and must {end} the {plan}. | Get me out of the yearly {plan}.""",
    "business": """Can I get a {deal} for {number} units? | Our {firm} wants to buy {number} of the {item}.
        | Do you have a {deal} for a {firm}? | Please send a {deal} for the {item}. | I purchase for a large {firm}.
        | What is your best {deal}? | We would like a demo for our {firm}. | Who can negotiate a {deal} with us?
        | Is a {deal} possible on big orders? | My {firm} is looking for a supplier.
        | We need {number} pieces and a good {deal}. | Could someone call our {firm} about a {deal}?
        | I'm interested in a {deal} on the {item}. | We are equipping a whole {firm} and want to order.
        | Would {number} units qualify for a {deal}? | Before our {firm} commits, we'd like a {deal}.""",
    "privacy": """Delete all my {data}. | Do you share my {data} with {outsiders}? | Send me a copy of my {data}.
        | I did not consent to {outsiders}. | How long do you keep my {data}? | Who can see my {data}?
        | Under GDPR I ask for my {data}. | Keep {outsiders} away from my profile.
        | Erase the {data} that you hold on me. | Are {outsiders} told what I view?
        | Where is my {data} stored? | I object to {outsiders} getting my {data}.
        | I'd like my {data} wiped from your systems. | Why do {outsiders} know about me?
        | Was my {data} exposed in a leak? | Never pass my {data} to {outsiders}.""",
}

TEAMS = tuple(_PATTERNS)
_PATTERNS_OF = {"train": slice(0, 8), "validation": slice(8, 12), "test": slice(12, 16)}
_GREETINGS = ["", "", "", "Hi. ", "Hello. ", "Hey. "]

_SYSTEM = f"Route the message to one team: {', '.join(_PATTERNS)}. Reply with the team only."


def generate(split: Literal["train", "validation", "test"], rows: int, seed: int) -> Iterator[Problem]:
    """Messages for each team in turn. They are distinct for as long as new ones can be found."""
    draw = random.Random(f"support/{split}/{seed}")
    seen: set[str] = set()
    for index in range(rows):
        team = TEAMS[index % len(TEAMS)]
        candidates = (_message(team, split, draw) for _ in range(50))
        text = next((text for text in candidates if text not in seen), None) or _message(team, split, draw)
        seen.add(text)
        yield Problem(
            id=f"support-{split}-{index}",
            messages=[{"role": "system", "content": _SYSTEM}, {"role": "user", "content": text}],
            answer=team,
            demonstration=[{"role": "assistant", "content": team}],
        )


def _message(team: str, split: str, draw: random.Random) -> str:
    pattern = draw.choice(_PATTERNS[team].split("|")[_PATTERNS_OF[split]]).strip()
    words = {slot: draw.choice(choices.split(", ")) for slot, choices in _WORDS.items()}
    return draw.choice(_GREETINGS) + pattern.format(**words)
