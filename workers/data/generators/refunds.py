"""Refunds in a shop, and the tools without which they cannot be found. No two splits share an order.

The training demonstrations are flawed on purpose, as real logs are: most forget to deduct the fee. Imitation learns
the calls and that habit with them, so a reward has something to mend.
"""

import json
import random
from collections.abc import Iterator

from workers.data.generators import Role
from workers.data.problem import Message, Problem
from workers.stage.errors import StageError

_FORGETFUL_SHARE = 0.6
_NUMBERS = range(1000, 10000)
_SHARES = {"train": slice(0, 7000), "validation": slice(7000, 8000), "test": slice(8000, 9000)}
_SYSTEM = "Reply with the refund only: what was paid, less the fee."
_REQUESTS = {
    "train": (
        "Refund order {}.",
        "I am returning order {}.",
        "What do I get back for {}?",
        "Order {}: refund, please.",
    ),
    "validation": ("How much is due on order {}?", "I sent {} back."),
    "test": ("What am I owed for order {}?", "Please take back {}."),
}


def order(number: int) -> dict[str, int]:
    """Look up an order.

    Args:
        number: Its number.
    """
    if number not in _NUMBERS:
        raise LookupError(f"there is no order {number}")
    draw = random.Random(f"order {number}")
    return {"paid": draw.randint(40, 99), "fee": draw.randint(11, 29)}


def subtract(a: int, b: int) -> int:
    """Work out a - b.

    Args:
        a: A number.
        b: A number.
    """
    return a - b


TOOLS = [order, subtract]


def generate(split: Role, rows: int, seed: int) -> Iterator[Problem]:
    # The shares do not depend on the seed, so sources with other seeds keep the splits apart too.
    numbers = random.Random("orders").sample(_NUMBERS, len(_NUMBERS))[_SHARES[split]]
    if rows > len(numbers):
        raise StageError(f"the generator refunds has {len(numbers):,} orders for {split}. Ask for no more rows")
    draw = random.Random(f"refunds {split} {seed}")
    for number in draw.sample(numbers, rows):
        found, request = order(number), draw.choice(_REQUESTS[split]).format(number)
        forgets = split == "train" and draw.random() < _FORGETFUL_SHARE
        shown, said = _called("order", {"number": number}, found), found["paid"]
        refund = found["paid"] - found["fee"]
        if not forgets:
            shown, said = shown + _called("subtract", {"a": found["paid"], "b": found["fee"]}, refund), refund
        yield Problem(
            id=f"refunds-{number}",
            messages=[{"role": "system", "content": _SYSTEM}, {"role": "user", "content": request}],
            answer=str(refund),
            demonstration=[*shown, {"role": "assistant", "content": str(said)}],
            info={"order": number},
        )


def _called(name: str, arguments: dict[str, int], result: object) -> list[Message]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "content": json.dumps(result)},
    ]
