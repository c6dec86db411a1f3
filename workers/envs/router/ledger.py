"""calls.jsonl: a line for each call that any attempt at a stage has made. No checkpoint takes one back."""

import threading
from collections import Counter
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

from workers.envs.router.settings import Worker
from workers.stage.files import FORMAT_VERSION, JsonObject, last_row, read_log, write_jsonl
from workers.stage.shared_log import SharedLog

_COUNTS = ("calls", "in_tok", "out_tok", "failed_calls", "estimated_calls")


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.epoch: int | None = None
        """The training epoch to which calls are charged from now on."""
        self._log = SharedLog(folder / "calls.jsonl", "tag")
        self._aside = folder / "calls.earlier.jsonl"
        self._lock = threading.Lock()
        self._sums: dict[tuple[int | None, str], Counter[str]] = {}
        self._workers: dict[str, dict[str, str]] = {}

    def add(
        self,
        tag: str,
        worker: Worker,
        in_tok: int,
        out_tok: int,
        *,
        error: str | None = None,
        estimated: bool = False,
        cut_off: bool = False,
    ) -> None:
        call = {"tag": tag, "model": worker.model, "provider": worker.provider, "epoch": self.epoch}
        usage = {"in_tok": in_tok, "out_tok": out_tok, "cost_usd": worker.cost_usd(in_tok, out_tok)}
        rest = {"estimated": estimated, "error": error, "cut_off": cut_off, "schema_version": FORMAT_VERSION}
        self._log.append(call | usage | rest, durable=True)

    def set_aside(self) -> None:
        """Begin an empty ledger, and keep the calls so far in a file that counts towards nothing."""
        with self._lock, suppress(FileNotFoundError):
            self._log.move_to(self._aside)
            self._sums = {}

    @property
    def has_set_aside(self) -> bool:
        return self._aside.exists()

    def cost_usd(self) -> float:
        return round(float(sum(sums["cost_usd"] for _, _, sums in self._current_sums())), 10)

    def epochs(self) -> set[int]:
        """The training epochs to which some call was charged."""
        return {epoch for epoch, _, _ in self._current_sums() if epoch is not None}

    def by_tag(self, epoch: int | None = None) -> dict[str, JsonObject]:
        """The usage of each tag, and `_total`: of one epoch, or of all calls."""
        tags: dict[str, Counter[str]] = {}
        total: Counter[str] = Counter()
        for own_epoch, tag, sums in self._current_sums():
            if epoch in (None, own_epoch):
                tags.setdefault(tag, Counter()).update(sums)
                total.update(sums)
        return {tag: self._workers[tag] | _usage(tags[tag]) for tag in sorted(tags)} | {"_total": _usage(total)}

    def result(self) -> JsonObject:
        """What a stage's result says of its calls."""
        return {"cost_usd": self.cost_usd(), "api": self.by_tag()}

    def amend_metrics(self) -> None:
        """Bring the last row of metrics.jsonl up to date: it tells what a stage that has no result has spent."""
        path = self._log.path.with_name("metrics.jsonl")
        last = last_row(path) or {"step": 0}
        if (spent := self.cost_usd()) > last.get("cost_usd", 0):
            earlier = (row for row, _ in pairwise(read_log(path)))
            write_jsonl(path, chain(earlier, [last | {"cost_usd": spent}]))

    def _current_sums(self) -> list[tuple[int | None, str, Counter[str]]]:
        """The usage of each epoch and tag, with the lines that any writer has added since the last look."""
        with self._lock:
            for call in self._log.new_rows():
                self._count(call)
            return [(epoch, tag, sums.copy()) for (epoch, tag), sums in self._sums.items()]

    def _count(self, call: JsonObject) -> None:
        self._workers[call["tag"]] = {name: call[name] for name in ("tag", "model", "provider")}
        sums = self._sums.setdefault((call["epoch"], call["tag"]), Counter())
        sums.update({name: call[name] for name in ("in_tok", "out_tok", "cost_usd")})
        sums.update(calls=1, failed_calls=int(call["error"] is not None), estimated_calls=int(call["estimated"]))


def _usage(sums: Counter[str]) -> JsonObject:
    return {name: sums[name] for name in _COUNTS} | {"cost_usd": round(float(sums["cost_usd"]), 10)}
