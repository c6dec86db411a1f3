"""One turn: which of two words is of the kind that is asked for? The splits share no word."""

# mypy: disable-error-code="import-not-found, misc, untyped-decorator"

import random
import re
from collections.abc import Iterator
from typing import Literal

import verifiers.v1 as vf

__all__ = ["PickWordTaskset"]

KINDS = {
    "an animal": "dog cat horse cow pig sheep lion tiger bear wolf fox rabbit mouse deer goat monkey frog snake",
    "a fruit": (
        "apple pear banana grape peach plum cherry lemon mango melon fig kiwi lime papaya apricot date berry guava"
    ),
    "a color": (
        "red blue green yellow purple pink brown black white gray violet beige cyan crimson teal indigo tan maroon"
    ),
    "a vehicle": "car bus truck train boat ship plane bike van taxi tram jeep scooter wagon ferry tractor canoe subway",
    "a tool": (
        "hammer saw drill wrench axe shovel knife rake chisel pliers spade hoe clamp file mallet scissors ruler brush"
    ),
}
SPLITS = ("train", "validation", "test")


class PickWordData(vf.TaskData):
    right: str
    wrong: str


class PickWordTask(vf.Task[PickWordData]):
    @vf.reward
    async def picked(self, trace: vf.Trace) -> float:
        words = re.findall(r"[a-z]+", trace.last_reply.lower())
        return float(self.data.right in words and self.data.wrong not in words)

    @vf.metric
    async def characters(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class PickWordConfig(vf.TasksetConfig):
    split: Literal["train", "validation", "test"] = "train"


class PickWordTaskset(vf.Taskset[PickWordTask, PickWordConfig]):
    def load(self) -> Iterator[PickWordTask]:
        words = [
            (kind, word) for kind, text in KINDS.items() for word in text.split()[SPLITS.index(self.config.split) :: 3]
        ]
        pairs = [(kind, right, wrong) for kind, right in words for other, wrong in words if other != kind]
        draw = random.Random(0)
        draw.shuffle(pairs)
        for kind, right, wrong in pairs:
            prompt = "Which is {}: {} or {}?".format(kind, *draw.sample([right, wrong], 2))
            data = PickWordData(system_prompt="Answer.", prompt=prompt, right=right, wrong=wrong)
            yield PickWordTask(data, self.config.task)
