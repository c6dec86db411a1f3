"""The router as general code sees it: its flags, its environment, and what it adds to reports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import PositiveFloat, ValidationInfo, field_validator

from workers.data.problem import Message, Problem
from workers.envs.env import Env
from workers.envs.router import actions
from workers.envs.router.account import Account, open_account
from workers.envs.router.env import ALWAYS, RouterEnv
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import STAND_IN, ApiOptions, RouterSettings
from workers.stage.files import JsonObject
from workers.stage.markdown import code
from workers.stage.settings import UNKEYED, Options

Results = Callable[[str], JsonObject]
"""A trial's result, by the name of the stage. Empty for a stage that did not run."""
_NOTABLE_FAILURES = 0.05


class RouterField(Options):
    """The router's part of `--env`."""

    router: RouterSettings | None = None
    """With it, the policy answers by directing workers, and `reward` judges its final answer."""

    @field_validator("router")
    @classmethod
    def _has_a_reward(cls, router: RouterSettings | None, info: ValidationInfo) -> RouterSettings | None:
        if router and info.data.get("reward", True) is None:
            raise ValueError("the router needs a reward that judges its final answers. Set task.reward")
        return router


class BillingSettings(Options):
    """The flags of a stage that may pay for calls."""

    api: Annotated[ApiOptions | None, UNKEYED] = None
    """How workers and judges are called, as JSON."""
    max_cost_usd: Annotated[PositiveFloat | None, UNKEYED] = None
    """Fail, keeping what is done, once all attempts together have paid workers and judges this much."""

    def require_prices(self, unpriced: Sequence[str]) -> None:
        """`unpriced` names the judges that have none."""
        if self.max_cost_usd and unpriced:
            raise ValueError(
                f"max_cost_usd cannot limit {unpriced[0]}, which has no prices. Add price_in and price_out to its "
                "args, in dollars for a million tokens, or as 0 if it is free"
            )

    def open_resources(self, folder: Path, *, writes_metrics: bool = True) -> AbstractContextManager[Account]:
        return open_account(folder, self.api, self.max_cost_usd, writes_metrics=writes_metrics)


class TrainingBillingSettings(BillingSettings):
    max_cost_usd: PositiveFloat | None = None
    """Stop, and save the adapter, once all attempts together have paid workers and judges this much."""


@dataclass(frozen=True)
class CardSection:
    title: str
    text: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Router:
    """The static methods read what stages have stored, and so need no settings."""

    name = "router"
    """The field of `--env` that holds its settings, and so turns it on."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self.max_turns, self.reward_weights = settings.max_steps_per_traj, settings.rewards.model_dump()

    def wrap(self, task: Env, account: Account | None) -> Env:
        """Its environment, in which `task` scores single answers."""
        assert account
        return RouterEnv(self._settings, task, account)

    def opening(self, problem: Problem) -> list[Message]:
        return actions.opening(self._settings, problem)

    @staticmethod
    def baseline_label(name: str) -> str | None:
        return name.replace(ALWAYS, "always @", 1) if name.startswith(ALWAYS) else None

    @staticmethod
    def copied_result(result: JsonObject, folder: Path) -> JsonObject:
        """The keys that change when a result is copied to `folder`. Calls count only where they were made."""
        return Ledger(folder).result() if "cost_usd" in result else {}

    @staticmethod
    def evaluation_warnings(result: JsonObject, policy: str) -> list[str]:
        calls = result.get("api", {}).get("_total")
        if calls and calls["failed_calls"] > _NOTABLE_FAILURES * calls["calls"]:
            return [f"{calls['failed_calls']} of {calls['calls']} calls failed while {policy} was evaluated"]
        return []

    @staticmethod
    def card_notes(results: Results) -> list[str]:
        if any(usage.get("provider") == STAND_IN for usage in results("check_workers").get("api", {}).values()):
            return ["**The workers were stand-ins:** programs with set skills and made-up prices, not language models."]
        return []

    @staticmethod
    def card_sections(results: Results) -> list[CardSection]:
        if not (checked := results("check_workers").get("api")):
            return []
        spent, rows = results("rl").get("api", {}), []
        for tag in sorted(checked.keys() - {"_total"}):
            names, used = [code(checked[tag][key]) for key in ("tag", "model", "provider")], spent.get(tag, {})
            rows.append([*names, used.get("calls", 0), f"{used.get('cost_usd', 0):.4f}"])
        text = "This model is a router: it writes one action a turn, and these workers give the answers."
        return [CardSection("Workers", text, ["tag", "model", "provider", "calls in RL", "dollars in RL"], rows)]
