"""Episodes in which the policy calls the user's tools. Whatever goes wrong with a call is a message and a metric."""

import copy
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, get_args

from workers.chat.offering import MALFORMED, is_final, with_tools
from workers.data.problem import Message, Problem
from workers.envs.env import Limit, Reward
from workers.envs.episode_settings import EpisodeOptions
from workers.envs.session import Session, SessionFactory
from workers.envs.tools.calling import HomeThread, TimedOut, in_new_thread, result_of
from workers.envs.tools.tool import BadArguments, as_text
from workers.envs.tools.toolbox import Toolbox, load_toolbox
from workers.envs.user_code import explain
from workers.envs.user_rewards import as_reward
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

Failure = Literal["malformed", "unknown", "bad_arguments", "exception", "bad_result", "timeout"]
_LONGEST_ERROR = 1000
_LAST_CALL_SECONDS = 8


def load_tools(references: list[str], episodes: EpisodeOptions) -> SessionFactory:
    return Tools(load_toolbox(references), episodes.tool_timeout)


class Tools(SessionFactory):
    def __init__(self, toolbox: Toolbox, timeout: float) -> None:
        self.toolbox, self.timeout = toolbox, timeout
        self.has_reward = toolbox.has_hook("get_reward")
        self._logged: set[tuple[str, object]] = set()

    def opening(self, problem: Problem) -> list[Message]:
        return with_tools(problem.messages, self.toolbox.schemas)

    def session(self, problem: Problem) -> Session:
        return _Calls(self, problem)

    def log_once(self, name: str, kind: object, words: str) -> None:
        """These may be faults of the tool's, and not of the policy's."""
        if (name, kind) not in self._logged:
            self._logged.add((name, kind))
            print(f"The tool {name} {words}. Later ones of this kind are only counted", file=sys.stderr, flush=True)


class _Calls(Session):
    def __init__(self, tools: Tools, problem: Problem) -> None:
        self._tools, self._toolbox, self._problem = tools, tools.toolbox, problem
        self._home: HomeThread | None = None
        self._instance: Any = None
        self._calls, self._is_closed = 0, False
        self._failures: Counter[Failure] = Counter()

    def open(self, opening: list[Message]) -> list[Message]:
        if (kind := self._toolbox.kind) is None:
            return opening
        self._home = HomeThread()
        self._instance = result_of(self._home.submit(kind))
        if not self._toolbox.has_hook("reset"):
            return opening
        observation = self._hook("reset", **_row_for(self._instance.reset, self._problem))
        if observation is None:
            return opening
        if not isinstance(observation, str):
            raise StageError(f"{kind.__name__}.reset must return text or None, not {observation!r:.60}")
        return [*opening[:-1], opening[-1] | {"content": opening[-1]["content"] + _storable(observation)}]

    def step(self, conversation: list[Message]) -> list[Message] | Reward:
        if is_final(reply := conversation[-1]):
            return self._reward()
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        self._calls += len(calls) + (MALFORMED in reply)
        answers = [{"role": "tool", "name": call["name"]} | self._answer(call) for call in calls]
        if MALFORMED not in reply:
            return answers
        # Templates take a tool's message only for a call, and some take no user's message after it.
        error = self._failed("malformed", reply[MALFORMED])
        if not answers:
            return [{"role": "user"} | error]
        return [*answers[:-1], answers[-1] | error | {"content": f"{answers[-1]['content']}\n{error['content']}"}]

    def cut_off(self, conversation: list[Message], limit: Limit) -> Reward:
        return self._reward()

    def metrics(self) -> dict[str, float]:
        each_kind = {f"tool_{kind}": float(self._failures[kind]) for kind in get_args(Failure)}
        return {"tool_calls": float(self._calls), "tool_failures": float(self._failures.total()), **each_kind}

    def close(self) -> None:
        self._is_closed = True
        try:
            if self._home and self._instance is not None and self._toolbox.has_hook("close"):
                if not self._failures["timeout"]:  # A stage that stops finds calls under way, which will soon end.
                    self._home.wait_until_idle(_LAST_CALL_SECONDS)
                self._hook("close")
        finally:
            if self._home:
                self._home.close()

    def _answer(self, call: JsonObject) -> Message:
        if self._is_closed:
            raise RuntimeError("the episode was closed")
        name, tools = call["name"], self._tools
        if (tool := self._toolbox.tools.get(name)) is None:
            return self._failed("unknown", f"there is no tool {name[:60]}. Tools: {', '.join(self._toolbox.tools)}")
        try:
            arguments = tool.checked(call["arguments"])
            job = functools.partial(getattr(self._instance, name) if tool.is_method else tool.function, **arguments)
            started = self._home.submit(job) if self._home and tool.is_method else in_new_thread(job)
            result = result_of(started, tools.timeout)
        except BadArguments as error:
            return self._failed("bad_arguments", str(error))
        except TimedOut:
            tools.log_once(name, "timeout", f"took over {tools.timeout:g} s (task.episodes.tool_timeout)")
            return self._failed("timeout", f"{name} did not answer within {tools.timeout:g} s")
        except Exception as error:
            tools.log_once(name, type(error), f"raised {explain(error)!r:.300}")
            return self._failed("exception", f"{type(error).__name__}: {error}")
        try:
            return {"content": _storable(as_text(result))}
        except Exception as error:
            tools.log_once(name, "bad_result", f"returned what is neither text nor JSON: {error}")
            return self._failed("bad_result", f"the result of {name} is not JSON")

    def _failed(self, kind: Failure, why: str) -> Message:
        self._failures[kind] += 1
        return {"content": _storable(f"Error: {why[:_LONGEST_ERROR]}"), "failure": kind}

    def _reward(self) -> Reward:
        return as_reward(self._hook("get_reward")) if self._tools.has_reward else Reward(None)

    def _hook(self, name: str, /, **arguments: Any) -> Any:
        """Only the episode's own time limits it."""
        assert self._home
        job = functools.partial(getattr(self._instance, name), **arguments)
        return result_of(self._home.submit(job))


def _row_for(reset: Callable[..., Any], problem: Problem) -> dict[str, Any]:
    """A copy of the columns that `reset` takes. As in TRL, `prompt` is the list of messages."""
    answer = {} if problem.answer is None else {"answer": problem.answer}
    row = answer | problem.info | {"prompt": with_tools(problem.messages, [])}
    parameters = inspect.signature(reset).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    if missing := [name for name, each in named.items() if name not in row and each.default is each.empty]:
        raise StageError(
            f"{reset.__qualname__} needs {missing[0]}, and row {problem.id} has only {', '.join(row)}. "
            "Name the parameter after a column, or give it a default"
        )
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return copy.deepcopy({name: value for name, value in row.items() if takes_all or name in named})


def _storable(text: str) -> str:
    """Half of a character, as from a badly encoded file name, can be neither tokenized nor saved."""
    return text.encode(errors="replace").decode()
