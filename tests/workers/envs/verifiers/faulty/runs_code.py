import verifiers.v1 as vf

__all__ = ["CodeTaskset"]


class CodeTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def passes(self, trace, runtime):
        raise NotImplementedError


class CodeTaskset(vf.Taskset[CodeTask]):
    def load(self):
        return []
