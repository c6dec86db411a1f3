"""A stage's dealings with workers: their clients, one ledger for all, and the limit on its spending."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from workers.envs.router.client import Client
from workers.envs.router.endpoints import ApiOptions, Worker
from workers.envs.router.ledger import Ledger

OUT_OF_MONEY = "max_cost_usd is spent"
"""The error of an episode that was cut short by it."""
# How long a stage that fails or is stopped waits for the calls under way, which are paid for either way.
_LAST_CALLS_SECONDS = 10


class Account:
    def __init__(self, folder: Path, options: ApiOptions | None, max_cost_usd: float | None, stack: ExitStack) -> None:
        self.ledger, self.options = Ledger(folder), options or ApiOptions()
        self._max_cost_usd, self._stack = max_cost_usd, stack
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
                self._clients[key] = Client(f"@{name}", worker, self.options, self.ledger, self.may_spend)
            clients[f"@{name}"] = self._clients[key]
        return clients

    def may_spend(self) -> bool:
        return not self._closed and (self._max_cost_usd is None or self.ledger.cost_usd() < self._max_cost_usd)

    def close(self) -> None:
        """Begin no more calls."""
        self._closed = True

    def settle(self, seconds: float | None = None) -> None:
        """Close, and wait for the calls under way, so that the ledger is final."""
        self.close()
        deadline = seconds and time.monotonic() + seconds
        for client in self._clients.values():
            client.wait_for_calls(deadline)

    def spent(self) -> dict[str, float]:
        """For a row of metrics. Empty, like `figures`, in a stage that has no workers."""
        return {"cost_usd": self.ledger.cost_usd()} if self._clients else {}

    def figures(self) -> dict[str, Any]:
        return self.ledger.figures() if self._clients else {}


@contextmanager
def open_account(
    folder: Path, options: ApiOptions | None, max_cost_usd: float | None = None, *, writes_metrics: bool = True
) -> Iterator[Account]:
    with ExitStack() as stack:
        account = Account(folder, options, max_cost_usd, stack)
        try:
            yield account
        except BaseException:
            account.settle(_LAST_CALLS_SECONDS)
            if writes_metrics:
                account.ledger.update_metrics()
            raise
