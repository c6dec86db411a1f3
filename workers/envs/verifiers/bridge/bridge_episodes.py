"""Plays the environment's episodes. verifiers asks an endpoint here for each reply, which the stage then supplies."""

# mypy: disable-error-code="import-not-found"

import asyncio
import itertools
import socket
import sys
from contextlib import AsyncExitStack
from typing import Any

import verifiers.v1 as vf
from aiohttp import web
from bridge_chat import Chat, Unplayable, as_message
from bridge_harness import opening
from verifiers.v1.clients.client import SESSION_ID_HEADER
from verifiers.v1.dialects.chat import ChatDialect
from verifiers.v1.task import task_key

Json = dict[str, Any]
_OF_AN_ENDLESS_TASKSET = 4096
_HONOURED = {"model", "messages", "tools", "stream", "stream_options"}


class Episode:
    def __init__(self) -> None:
        self.chat = Chat()
        self.events = asyncio.Queue[Json]()
        """For the stage: new messages, the reward or an error."""
        self.reply: asyncio.Future[Json | None] | None = None
        self.trace: Any = None
        self.playing: asyncio.Task[None] | None = None

    def fail(self, why: str) -> None:
        self.events.put_nowait({"error": why})
        self.abandon()

    def abandon(self) -> None:
        if self.playing:
            self.playing.cancel()
        if self.reply and not self.reply.done():
            self.reply.set_result(None)


class Episodes:
    """Its public methods are the stage's actions."""

    def __init__(self, env: Any, seat: str, limit: int | None, listener: socket.socket, notes: list[str]) -> None:
        self._env, self._seat, self._limit, self._listener, self._notes = env, seat, limit, listener, notes
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._context = vf.ModelContext("policy", vf.EvalClientConfig(base_url=url, api_key_var="NO_KEY"))
        self._tasks: dict[str, Any] = {}
        self._open: dict[int, Episode] = {}
        self._by_trace: dict[str, Episode] = {}
        self._playing: set[asyncio.Task[None]] = set()
        self._serving: asyncio.Task[None] | None = None
        self._stack = AsyncExitStack()
        self._said: set[str] = set()

    async def tasks(self) -> Json:
        return {"tasks": [_described(task) for task in self._loaded().values()]}

    async def open(self, episode: int, key: str) -> Json:
        if key not in self._loaded():
            raise ValueError(
                "its tasks are not those that were stored. Its taskset must load the same ones each time: give it a "
                "seed. If its data has changed, rerun the stage bootstrap"
            )
        own = self._open[episode] = Episode()
        self._serving = self._serving or asyncio.create_task(self._serve())
        await asyncio.shield(self._serving)
        if episode in self._open:
            own.playing = asyncio.create_task(self._play(own, self._tasks[key]))
            self._playing.add(own.playing)
            own.playing.add_done_callback(self._playing.discard)
        return await own.events.get()

    async def reply(self, episode: int, reply: Json, tokens: int) -> Json:
        if own := self._open.get(episode):
            return await self._resume(own, own.chat.completion(reply, tokens))
        return {"error": "the episode was closed"}

    async def stop(self, episode: int, why: str) -> Json:
        """Refuses the turn as verifiers' own limits do, so that what was played is scored."""
        if not (own := self._open.get(episode)):
            return {"error": "the episode was closed"}
        own.trace.stop(why)
        event = await self._resume(own, None)
        return {"error": "it went on after it was cut off"} if "messages" in event else event

    async def close(self, episode: int) -> Json:
        if own := self._open.pop(episode, None):
            self._by_trace.pop(own.trace and own.trace.id, None)
            own.fail("the episode was closed")
        return {}

    async def shut_down(self) -> None:
        for episode in list(self._open):
            await self.close(episode)
        await asyncio.gather(*self._playing, return_exceptions=True)
        await self._stack.aclose()

    def _loaded(self) -> dict[str, Any]:
        if not self._tasks:
            taskset = self._env.taskset
            tasks = list(
                itertools.islice(taskset, self._limit or (None if taskset.bounded else _OF_AN_ENDLESS_TASKSET))
            )
            if not tasks:
                raise ValueError("it has no tasks with these args")
            if len(keyed := {task.key: task for task in tasks}) < len(tasks):
                raise ValueError("some of its tasks have the same key")
            self._tasks = keyed
        return self._tasks

    async def _serve(self) -> None:
        for note in self._notes:
            self._say(note)
        app = web.Application(client_max_size=1 << 30)
        app.add_routes([web.post("/v1/chat/completions", self._complete), web.route("*", "/{path:.*}", self._refuse)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, self._listener, backlog=1024).start()
        await self._stack.enter_async_context(self._env.serving())

    async def _play(self, own: Episode, task: Any) -> None:
        def watch(trace: Any) -> None:
            if trace.agent.name != self._seat:
                return
            if own.trace:
                own.fail("it runs the policy more than once in an episode, and only one chat can be trained")
            elif not trace.agent.trainable:
                own.fail(f"it marks {self._seat}, which the policy plays, as not to be trained")
            else:
                own.trace, self._by_trace[trace.id] = trace, own

        try:
            own.events.put_nowait(_outcome(await self._env.run_episode(task, self._context, on_trace=watch), own.trace))
        except Exception as error:
            own.events.put_nowait({"error": f"{type(error).__name__}: {error}"})

    @staticmethod
    async def _resume(own: Episode, completion: Json | None) -> Json:
        if own.reply and not own.reply.done():
            own.reply.set_result(completion)
        return await own.events.get()

    async def _complete(self, request: web.Request) -> web.Response:
        if not (own := self._by_trace.get(request.headers.get(SESSION_ID_HEADER, ""))):
            return _error("no such episode")
        body = await request.json()
        if ignored := body.keys() - _HONOURED:
            self._say(f"the stage decides how replies are sampled, so it ignores {', '.join(sorted(ignored))}")
        try:
            if own.reply and not own.reply.done():
                raise Unplayable("it asked for two replies at once, and only one chat can be trained")
            own.events.put_nowait(own.chat.news(body))
        except Unplayable as error:
            own.fail(str(error))
            return _error(str(error))
        own.reply = asyncio.get_running_loop().create_future()
        if (completion := await own.reply) is None:
            return _error("the episode is over")
        if body.get("stream"):
            events = b"".join(ChatDialect().stream_events(completion))
            return web.Response(body=events, content_type="text/event-stream")
        return web.json_response(completion)

    async def _refuse(self, request: web.Request) -> web.Response:
        if request.path.startswith("/unnamed"):
            return _error("its code calls a model with no base_url, and verifiers' hosted default is turned off")
        return _error(f"the policy speaks only OpenAI's chat completions, and not {request.path}")

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            print(f"Note: {self._env.config.taskset.id}: {note}", file=sys.stderr, flush=True)


def _error(message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=400)


def _described(task: Any) -> Json:
    data = task.data.model_dump(mode="json", exclude={"idx"})
    own = (data.keys() - vf.TaskData.model_fields.keys()) | {"name"}
    return {
        "key": task.key,
        "content": task_key({name: value for name, value in data.items() if name not in ("id", "name")}),
        "messages": [as_message(message) for message in opening(task.data)],
        "columns": {
            name: value for name, value in data.items() if name in own and isinstance(value, str | int | float)
        },
    }


def _outcome(episode: Any, trace: Any) -> Json:
    if not episode.ok:
        last = episode.last_error or next(each.last_error for each in episode.traces if not each.ok)
        return {"error": f"{last.type}: {last.message}"}
    if not trace:
        return {"error": "it never ran the policy"}
    if trace.is_timeout:
        return {"error": f"it stopped with {trace.stop_condition}"}
    if not trace.rewards or None in trace.rewards.values():
        return {"error": "it left the episode without a reward"}
    metrics = {name: value for name, value in trace.metrics.items() if value is not None}
    return {"reward": trace.reward, "parts": metrics | {name: each.score for name, each in trace.rewards.items()}}
