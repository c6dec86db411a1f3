"""A tool: ask how many of an item are in stock. One tool server is shared by all episodes."""

# mypy: disable-error-code="import-not-found, misc, untyped-decorator"

import verifiers.v1 as vf

__all__ = ["StockTaskset"]

STOCK = {"bolts": 41, "nuts": 17, "washers": 96, "screws": 58}


class Stock(vf.Toolset[vf.SharedToolsetConfig]):
    @vf.tool
    def count(self, item: str) -> int:
        """How many of an item are in stock."""
        return STOCK[item]


class StockData(vf.TaskData):
    item: str


class StockTask(vf.Task[StockData]):
    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == str(STOCK[self.data.item]))


class StockConfig(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class StockTaskset(vf.Taskset[StockTask, StockConfig]):
    def load(self) -> list[StockTask]:
        return [StockTask(StockData(prompt=f"How many {item}?", item=item), self.config.task) for item in STOCK]

    @classmethod
    def toolsets(cls, config: StockConfig) -> list[vf.Toolset]:
        return [Stock(config.tools)]


if __name__ == "__main__":
    Stock.run()
