"""An OpenEnv server: two rooms, each with three coloured doors and the key to one. A wrong door ends the episode."""

# OpenEnv ships no type information.
# mypy: disable-error-code="import-untyped, misc"

import argparse
import random
import re
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

COLOURS = ("red", "blue", "green", "yellow", "black", "white", "brown", "pink", "orange", "purple", "gray", "gold")
DOORS = 3
MOST_WORDS = 3


class Choice(Action):
    text: str


class Room(Observation):
    description: str = ""


class Doors(Environment[Choice, Room, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, rooms: int = 2, **_: Any) -> Room:
        self._draw, self._rooms, self._opened = random.Random(seed), rooms, 0
        return Room(description=self._next_room())

    def step(self, action: Choice, timeout_s: float | None = None, **_: Any) -> Room:
        """The first colour in the reply is the door that is tried. A wordy reply earns half."""
        words = re.findall(r"[a-z]+", action.text.lower())
        named = [word for word in words if word in COLOURS]
        if named[:1] != [self._key]:
            return Room(reward=0, done=True)
        self._opened += 1
        reward = (1 if len(words) <= MOST_WORDS else 0.5) / self._rooms
        return Room(description=self._next_room(), reward=reward, done=self._opened == self._rooms)

    @property
    def state(self) -> State:
        return State(step_count=self._opened)

    def _next_room(self) -> str:
        doors = self._draw.sample(COLOURS, DOORS)
        self._key = self._draw.choice(doors)
        return f"Doors: {', '.join(doors)}. Your key is {self._key}. Which door?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--sessions", type=int, default=256)
    given = parser.parse_args()
    # Unlike create_app, this never adds the Gradio page, which reports its use to Gradio.
    app = create_fastapi_app(Doors, Choice, Room, max_concurrent_envs=given.sessions)
    uvicorn.run(app, host=given.host, port=given.port, log_level="warning")


if __name__ == "__main__":
    main()
