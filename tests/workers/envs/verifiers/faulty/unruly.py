"""Each task misbehaves in the way that its prompt names."""

import asyncio
import os

import verifiers.v1 as vf

__all__ = ["UnrulyEnv", "UnrulyTaskset"]

WAYS = [
    "behaves",
    "streams",
    "raises",
    "rewrites",
    "twice",
    "unpaid",
    "judged",
    "secrets",
    "truncated",
    "hangs",
    "dies",
]
print("Importing it prints this.")


class UnrulyTask(vf.Task[vf.TaskData]):
    @vf.intercept
    def rewrite(self, response: vf.Response) -> vf.Response | None:
        if self.data.prompt != "rewrites":
            return None
        return response.model_copy(update={"message": vf.AssistantMessage(content="Something else")})


class UnrulyTaskset(vf.Taskset[UnrulyTask]):
    def load(self):
        return [UnrulyTask(vf.TaskData(prompt=way), self.config.task) for way in WAYS]


class UnrulyConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(harness={"id": "streaming"}, sampling={"top_p": 0.5})


class UnrulyEnv(vf.Env[UnrulyConfig]):
    async def run(self, task, agents):
        way = task.data.prompt
        async with agents.agent.interaction(task) as chat:
            await chat.turn()
            await chat.turn("Again")
        if way == "raises":
            raise KeyError("no such table")
        if way == "twice":
            await agents.agent.run(task)
        if way == "judged":
            await vf.Judge().complete("Is it good?")
        if way == "secrets":
            chat.trace.record_metrics({name: name in os.environ for name in ("PRIME_API_KEY", "MY_TOKEN", "COLOUR")})
        if way == "truncated":
            chat.trace.record_metric("truncated", chat.trace.is_truncated)
        if way == "hangs":
            await asyncio.Future()
        if way == "dies":
            os._exit(3)
        if way != "unpaid":
            chat.trace.record_reward("paid", 0.5, weight=2)
