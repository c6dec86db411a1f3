"""Its own defaults name a hosted sandbox, a judge's server and a tool's."""

import verifiers.v1 as vf

__all__ = ["HostedEnv", "HostedTaskset"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    pass


class HostedTasksetConfig(vf.TasksetConfig):
    judge: vf.JudgeConfig = vf.JudgeConfig()
    tools_in_code: bool = False


class HostedTaskset(vf.Taskset[vf.Task, HostedTasksetConfig]):
    def load(self):
        return []

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig(runtime=vf.PrimeConfig()))] if config.tools_in_code else []


class HostedConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.PrimeConfig())


class HostedEnv(vf.Env[HostedConfig]):
    async def run(self, task, agents):
        raise NotImplementedError
