"""Small environments, written against the real `openenv`."""

import random
from typing import ClassVar

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field, field_validator

from benchmarks.openenv_doors import Choice, Doors, Room


class Number(Action):
    number: int


class Move(Action):
    """Walk along the line."""

    steps: int = Field(ge=1)
    backwards: bool = False

    @field_validator("steps")
    @classmethod
    def _is_lucky(cls, steps):
        if steps == 13:
            raise ValueError("unlucky")
        return steps


class Position(Observation):
    at: int = 0
    goal: int = 0
    note: str | None = None


class Walk(Environment):
    """Pays 0.25 for each move, and 1 more at the goal."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    open_now: ClassVar[set] = set()
    pay = 0.25
    state = State()

    def reset(self, seed=None, goal=5, broken=False, **_):
        if broken:
            raise RuntimeError("no such level")
        self.open_now.add(self)
        self.at, self.goal = 0, goal or random.getrandbits(60)
        return Position(at=0, goal=self.goal, metadata={"secret": "hidden"})

    def step(self, action, **_):
        steps = action.number if isinstance(action, Number) else action.steps * (-1 if action.backwards else 1)
        if self.at + steps < 0:
            raise ValueError("There is a wall.")
        self.at += steps
        done = self.at == self.goal
        return Position(at=self.at, goal=self.goal, reward=self.pay + done, done=done)

    def close(self):
        self.open_now.discard(self)


class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("shop")

        @tools.tool
        def price(item: str) -> int:
            """What an item costs."""
            return {"pen": 3}[item]

        @tools.tool
        def pay(amount: int) -> str:
            """Pay, and leave."""
            return "paid"

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Observation(metadata={"status": "ready"})

    async def step_async(self, action, **_):
        observation = await super().step_async(action)
        if getattr(action, "tool_name", None) == "pay" and not observation.error:
            observation.reward, observation.done = action.arguments["amount"] == 3, True
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


def _fails():
    raise RuntimeError("no licence")


def all_games():
    app = FastAPI()
    for path, (env, action, observation, sessions) in {
        "doors": (Doors, Choice, Room, 64),
        "one": (Doors, Choice, Room, None),
        "two": (Doors, Choice, Room, 2),
        "count": (Walk, Number, Position, 128),
        "walk": (Walk, Move, Position, 64),
        "shop": (Shop, CallToolAction, CallToolObservation, 4),
        "unbuilt": (_fails, Choice, Room, None),
    }.items():
        app.mount(f"/{path}", create_fastapi_app(env, action, observation, max_concurrent_envs=sessions))
    return app
