"""Tools as users write them."""

import asyncio
import datetime
import sqlite3
import sys
import threading
from typing import Literal

import numpy as np

EVENTS = []
RELEASE = threading.Event()


def add(a: int, b: float = 0.5, unit: Literal["kg", "g"] | None = None) -> float:
    """Add.

    Args:
        a: One.
        b: The other.
        unit: Of both.
    """
    return a + b


def misbehave(how: str) -> dict:
    """Go wrong.

    Args:
        how: The way. (choices: ["raise", "exit", "object", "nan", "hang", "late", "rich", "half"])
    """
    if how == "raise":
        raise KeyError("gone")
    if how == "late":
        raise TimeoutError("its own")
    if how == "exit":
        sys.exit(3)
    if how == "hang":
        RELEASE.wait()
    rich = {"on": datetime.date(2024, 1, 2), "n": np.int64(3)}
    return {"object": object(), "nan": float("nan"), "rich": rich, "half": "a\ud800"}.get(how)


async def nap(seconds: float) -> str:
    """Sleep.

    Args:
        seconds: How long.
    """
    if seconds < 0:
        sys.exit(3)
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        RELEASE.set()
        raise
    return "awake"


FUNCTIONS = [add, misbehave, nap]


class Till:
    def __init__(self):
        self._db = sqlite3.connect(":memory:")
        self._db.execute("create table paid (amount)")

    def reset(self, target, **row):
        self._target = target
        EVENTS.append(row)
        return f" Reach {target}."

    def pay(self, amount: int) -> int:
        """Pay in.

        Args:
            amount: How much.
        """
        if amount < 0:
            RELEASE.wait()
        self._db.execute("insert into paid values (?)", [amount])
        return self._total()

    def get_reward(self):
        return self._total() / self._target

    def close(self):
        EVENTS.append("closing")
        self._db.close()
        EVENTS.append("closed")

    def _total(self):
        return self._db.execute("select coalesce(sum(amount), 0) from paid").fetchone()[0]


class Desk:
    async def reset(self):
        self._closed = []

    async def close(self, ticket: int) -> None:
        """Close a ticket.

        Args:
            ticket: Which.
        """
        self._closed.append(ticket)

    async def get_reward(self):
        return len(self._closed)


class Idle:
    def reset(self):
        pass


class Configured(Desk):
    def __init__(self, url):
        self.url = url


def undescribed(a: int):
    """Says nothing of a."""


def starred(*a: int):
    """Takes many."""


NUMBER = 3
