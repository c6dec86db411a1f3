"""Plays episodes on an OpenEnv server, each over a connection of its own."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from websockets.exceptions import ConnectionClosed

from workers.chat.offering import with_tools
from workers.data.problem import Message, Problem
from workers.envs.env import Limit, Reward
from workers.envs.episode_settings import EpisodeOptions
from workers.envs.openenv.actions import ActionForm, InvalidAction, action_form
from workers.envs.openenv.client import Connection, Server, ServerError
from workers.envs.openenv.observations import Describe, describer
from workers.envs.openenv.problems import PLACEHOLDER, reset_of
from workers.envs.openenv.settings import OpenEnvOptions
from workers.envs.session import Session, SessionFactory
from workers.envs.user_code import explain
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_FAILURES_IN_A_ROW = 64
_MOST_WARNINGS = 8


class OpenEnvFactory(SessionFactory):
    def __init__(self, options: OpenEnvOptions, episodes: EpisodeOptions) -> None:
        self.server, self.options = Server(options.openenv, episodes.timeout, options.max_wait), options
        self._lock = threading.Lock()
        self._conversions: tuple[ActionForm, Describe] | None = None
        self._openings: dict[str, int] = {}
        self._warnings: set[str] = set()
        self._failures = 0

    def session(self, problem: Problem) -> "OpenEnvSession":
        return OpenEnvSession(self, problem)

    def whole_opening(self, problem: Problem) -> list[Message]:
        with closing(self.session(problem)) as session:
            while not session.reserve(1):
                pass
            try:
                return session.open(problem.messages)
            except ServerError as error:
                raise StageError(f"the OpenEnv server failed to reset with {reset_of(problem)}: {error}") from None

    def conversions(self) -> tuple[ActionForm, Describe]:
        with self._lock:
            if self._conversions is None:
                schemas, options = self.server.schemas(), self.options
                form = action_form(options.action, schemas["action"])
                self._conversions = form, describer(options.observation, schemas)
                print(f"OpenEnv at {self.server.url}: {form.label}", flush=True)
            return self._conversions

    def note_opening(self, problem: Problem, text: str) -> None:
        if self._openings.setdefault(problem.id, hash(text)) != hash(text):
            self.warn("one seed gave two first observations, so a group's episodes differ by luck. Use reset's seed")

    def note_end(self, failure: Exception | None) -> None:
        with self._lock:
            self._failures = self._failures + 1 if failure else 0
            if failure and self._failures >= _FAILURES_IN_A_ROW:
                why = failure if isinstance(failure, ServerError) else explain(failure)
                raise StageError(f"{self._failures} OpenEnv episodes in a row failed, the last with: {why}")

    def warn(self, text: str) -> None:
        with self._lock:
            if text not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
                self._warnings.add(text)
                print(f"Warning: {text}", flush=True)


class OpenEnvSession(Session):
    def __init__(self, factory: OpenEnvFactory, problem: Problem) -> None:
        self._factory, self._problem = factory, problem
        self._connection: Connection | None = None
        self._observation: JsonObject = {}
        self._total, self._is_done = 0.0, False
        self._actions = self._invalid = 0

    def reserve(self, seconds: float) -> bool:
        self._form, self._describe = self._factory.conversions()
        self._connection = self._factory.server.connect(seconds)
        return self._connection is not None

    def open(self, opening: list[Message]) -> list[Message]:
        if (reset := reset_of(self._problem)) is None:
            raise StageError(
                "a problem has no seed for OpenEnv's reset. Set task.environment for the whole task, "
                "or take the split from a source such as {seeds: 64}"
            )
        with self._counting_failures():
            first = self._ask("reset", reset)
            if first.get("done"):
                raise ServerError({"message": "the episode was done as soon as it was reset"})
            self._observation = first["observation"]
            text = self._describe(self._observation)
            tools = self._form.tools(lambda action: self._ask("step", action))
        self._factory.note_opening(self._problem, text)
        messages = _with_observation(opening, text, self._form.instruction)
        return with_tools(messages, tools) if tools else messages

    def step(self, conversation: list[Message]) -> list[Message] | Reward:
        reply = conversation[-1]
        calls = reply.get("tool_calls", ())
        with self._counting_failures():
            try:
                actions = self._form.actions(reply, self._observation)
            except InvalidAction as fault:
                self._actions += 1
                answers = [self._refusal(str(fault))] * max(1, len(calls))
            else:
                answers = [self._take(action) for action in actions if not self._is_done]
        if self._is_done or not answers:
            return self._reward()
        if not calls:
            return [{"role": "user", **answer} for answer in answers]
        named = zip(calls, answers, strict=False)
        return [{"role": "tool", "name": call["function"]["name"], **answer} for call, answer in named]

    def cut_off(self, conversation: list[Message], limit: Limit) -> Reward:
        return self._reward()

    def metrics(self) -> dict[str, float]:
        return {"actions": self._actions, "invalid_actions": self._invalid}

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _take(self, action: JsonObject) -> JsonObject:
        """The fields of the message that answers it."""
        self._actions += 1
        try:
            result = self._ask("step", action)
        except ServerError as error:
            return self._refusal(self._why_refused(error))
        self._observation, self._is_done = result["observation"], bool(result.get("done"))
        self._total += (earned := result.get("reward") or 0)
        if earned < 0 and self._factory.options.invalid_reward is None:
            self._factory.warn(
                "a step earned less than 0, so invalid actions, which earn 0, may be the best-paid play. "
                "Set task.environment.invalid_reward"
            )
        answer = {"content": "" if self._is_done else self._describe(self._observation)}
        if action.get("type") == "call_tool" and self._observation.get("error"):
            self._invalid += 1
            answer["failure"] = "invalid_action"
        return answer

    def _why_refused(self, error: ServerError) -> str:
        if error.code == "VALIDATION_ERROR":
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.details.get("errors", ()))
            return "; ".join(faults) or str(error)
        if error.code == "EXECUTION_ERROR":  # Games raise for an illegal move, but so does a bug.
            self._factory.warn(f"the environment's step raised, which counts as an invalid action: {error}")
            return str(error)
        if "Unable to serialize" not in str(error):
            raise error
        # OpenEnv 0.10 cannot report the ValueError of an action's own validator, and drops the session.
        self._factory.warn("a validator refused an action, on which OpenEnv ends the episode. Raise in step instead")
        self._is_done = True
        return str(error)

    def _refusal(self, why: str) -> JsonObject:
        self._invalid += 1
        return {"content": f"Invalid action. {why}", "failure": "invalid_action"}

    def _reward(self) -> Reward:
        self._factory.note_end(None)
        return Reward(
            self._total + self._invalid * (self._factory.options.invalid_reward or 0), valid=not self._invalid
        )

    def _ask(self, kind: str, data: JsonObject) -> JsonObject:
        assert self._connection
        try:
            return self._connection.ask(kind, data)
        except ConnectionClosed:
            if not self._connection.is_closed:
                self._factory.server.schemas()  # It fails the stage if the server is gone.
            raise

    @contextmanager
    def _counting_failures(self) -> Iterator[None]:
        try:
            yield
        except StageError:
            raise
        except Exception as error:
            self._factory.note_end(error)
            raise


def _with_observation(opening: list[Message], text: str, instruction: str) -> list[Message]:
    """It follows the row's own prompt, unless that is a recording which holds it already."""
    *before, last = opening
    if last["role"] != "user":
        before, last = opening, {"role": "user", "content": ""}
    own = "" if last.get(PLACEHOLDER) else last["content"]
    added = [part for part in (text, instruction) if part and f"\n{part.strip()}\n" not in f"\n{own}\n"]
    if not (own or text or before):
        raise StageError(
            "the server's first observation has no text, so nothing tells the model what to do. Set task.system or "
            "task.environment.observation, or give rows with a prompt and a seed"
        )
    content = "\n\n".join(filter(None, (own, *added))) or "Begin."
    return [*before, {name: value for name, value in last.items() if name != PLACEHOLDER} | {"content": content}]
