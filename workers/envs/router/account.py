"""A stage's paid calls to models: a ledger, with the clients that write to it and a limit on their spending."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

from workers.envs.router.client import Client
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import ApiOptions, Worker
from workers.stage.files import JsonObject

T = TypeVar("T")

OUT_OF_MONEY = "max_cost_usd is spent"
"""The error of an episode that the limit cut short."""
# How long a stage that fails or is stopped waits for the calls under way, which are paid for either way.
_LAST_CALLS_SECONDS = 10
_COST_LIMIT = "COST LIMIT"


class Account(Ledger):
    limit_setting = "max_cost_usd"
    metric_names = ("cost_usd",)

    def __init__(self, folder: Path, options: ApiOptions | None, max_cost_usd: float | None, stack: ExitStack) -> None:
        super().__init__(folder)
        self._options, self._max_cost_usd, self._stack = options or ApiOptions(), max_cost_usd, stack
        self._clients: dict[tuple[str, str], Client] = {}
        self._stand_ins: dict[str, Worker] = {}
        self._folder, self._closed, self._pays = folder, False, False
        self._shared: dict[object, Any] = {}

    def clients(self, workers: Mapping[str, Worker] | None) -> dict[str, Client]:
        """A client for each tag. With no workers, they call the stand-ins, which are threads of this process."""
        if workers is None and not self._stand_ins:
            from workers.envs.router.stand_ins import serving

            self._stand_ins = self._stack.enter_context(serving())
            print("The workers are stand-ins: small programs on loopback, whose prices are made up", flush=True)
        clients, self._pays = {}, True
        for name, worker in (workers or self._stand_ins).items():
            if (key := (name, worker.model_dump_json())) not in self._clients:
                self._clients[key] = Client(f"@{name}", worker, self._options, self, self.exhausted)
            clients[f"@{name}"] = self._clients[key]
        return clients

    def judge_client(self, name: str, worker: Worker, concurrency: int | None) -> Client:
        """Judges that call one model alike share a client, whose tag is the first one's name."""
        options = self._options.model_copy(update={"concurrency": concurrency or self._options.concurrency})
        if (key := (f"judge x {options.concurrency}", worker.model_dump_json())) not in self._clients:
            taken = {client.tag for client in self._clients.values()}
            tag = next(tag for tag in chain([name], (f"{name}_{n}" for n in count(2))) if tag not in taken)
            client = Client(tag, worker, options, self, self.exhausted)
            if not worker.model:
                client.adopt_listed_model()
            self._clients[key] = client
            self._pays |= bool(worker.price_in or worker.price_out)
        return self._clients[key]

    def shared(self, kind: Callable[[Path], T]) -> T:
        """The stage's one object of that kind, made for its folder."""
        if kind not in self._shared:
            self._shared[kind] = kind(self._folder)
        found: T = self._shared[kind]
        return found

    def at_exit(self, close: Callable[[], None]) -> None:
        """For what an environment holds until the stage ends."""
        self._stack.callback(close)

    @property
    def in_use(self) -> bool:
        """Whether any environment calls a model."""
        return bool(self._clients)

    @property
    def pays(self) -> bool:
        """Whether an episode that is lost may have been paid for."""
        return self._pays

    def exhausted(self) -> bool:
        return self._closed or (self._max_cost_usd is not None and self.cost_usd() >= self._max_cost_usd)

    @staticmethod
    def aborted(error: str | None) -> bool:
        """Whether an episode with this `Reward.error` ended only because the account was exhausted."""
        return error == OUT_OF_MONEY

    def stop_reason(self, step: int) -> str:
        """For the result of a training run that exhausted it."""
        spent, limit = self.cost_usd(), self._max_cost_usd
        return f"{_COST_LIMIT}: ${spent:.6g} spent after batch {step}, and max_cost_usd is {limit:g}."

    @staticmethod
    def is_stop_reason(reason: str | None) -> bool:
        """Whether a run with this `stop_reason` ended because it was exhausted."""
        return (reason or "").startswith(_COST_LIMIT)

    def exhausted_message(self) -> str:
        """The error of an evaluation that exhausted it."""
        who = "workers" if any(client.tag.startswith("@") for client in self._clients.values()) else "the judge's calls"
        return (
            f"{who} have cost ${self.cost_usd():.6g}, and problems are left. Raise "
            f"evaluate.max_cost_usd ({self._max_cost_usd}) and run it again: what is done is kept."
        )

    def spending(self) -> str:
        """A sentence on the calls and their cost, for a command that writes no result."""
        total, limit = self.by_tag()["_total"], self._max_cost_usd
        return f"{total['calls']} calls cost ${total['cost_usd']:.6g}" + f" (--max-cost-usd is {limit})" * bool(limit)

    def close(self) -> None:
        self._closed = True

    def drain(self, seconds: float | None = None) -> None:
        """Begin no more calls, and wait for those under way, so that the sums are final."""
        self.close()
        deadline = seconds and time.monotonic() + seconds
        for client in self._clients.values():
            client.wait_for_calls(deadline)

    def metrics(self) -> dict[str, float]:
        return {"cost_usd": self.cost_usd()} if self.in_use else {}

    def result(self) -> JsonObject:
        return super().result() if self.in_use else {}

    def report(self, epoch: int | None = None) -> JsonObject:
        """Its section of report.json: of one epoch, or of the whole run."""
        usage = self.by_tag(epoch)
        return {"api": {tag: own | {"cost_usd": round(own["cost_usd"], 4)} for tag, own in usage.items()}}


@contextmanager
def open_account(
    folder: Path, options: ApiOptions | None, max_cost_usd: float | None = None, *, writes_metrics: bool = True
) -> Iterator[Account]:
    with ExitStack() as stack:
        account = Account(folder, options, max_cost_usd, stack)
        try:
            yield account
        except BaseException:
            account.drain(_LAST_CALLS_SECONDS)
            if writes_metrics:
                account.amend_metrics()
            raise
