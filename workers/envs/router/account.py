"""A stage's paid calls to models: a ledger, with the clients that write to it and a limit on their spending."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workers.envs.router.client import Client
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import ApiOptions, Worker
from workers.stage.files import JsonObject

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
        self._closed = False

    def clients(self, workers: Mapping[str, Worker] | None) -> dict[str, Client]:
        """By tag. With no workers, the stand-ins: threads of this process, which therefore cannot outlive it."""
        if workers is None and not self._stand_ins:
            from workers.envs.router.stand_ins import serving

            self._stand_ins = self._stack.enter_context(serving())
            print("The workers are stand-ins: small programs on loopback, whose prices are made up", flush=True)
        clients = {}
        for name, worker in (workers or self._stand_ins).items():
            if (key := (name, worker.model_dump_json())) not in self._clients:
                self._clients[key] = Client(f"@{name}", worker, self._options, self, self.exhausted)
            clients[f"@{name}"] = self._clients[key]
        return clients

    @property
    def in_use(self) -> bool:
        """Whether any environment calls a worker, so that an episode which is lost has been paid for."""
        return bool(self._clients)

    def exhausted(self) -> bool:
        return self._closed or (self._max_cost_usd is not None and self.cost_usd() >= self._max_cost_usd)

    def aborted(self, error: str | None) -> bool:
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
        return (
            f"workers have cost ${self.cost_usd():.6g}, and problems are left. Raise "
            f"evaluate.max_cost_usd ({self._max_cost_usd}) and run it again: what is done is kept."
        )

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
