"""The router as general code sees it."""

from pathlib import Path

from workers.data.problem import Message, Problem
from workers.envs.env import Env
from workers.envs.plugin import CardSection, Plugin, Resources, Results
from workers.envs.router import actions
from workers.envs.router.account import Account
from workers.envs.router.endpoints import STAND_IN
from workers.envs.router.env import ALWAYS, RouterEnv
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import RouterSettings
from workers.stage.files import JsonObject

_NOTABLE_FAILURES = 0.05


class Router(Plugin):
    name = "router"

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self.max_turns, self.reward_weights = settings.max_steps_per_traj, settings.rewards.model_dump()

    def wrap(self, task: Env, resources: Resources | None) -> Env:
        assert isinstance(resources, Account)
        return RouterEnv(self._settings, task, resources)

    def opening(self, problem: Problem) -> list[Message]:
        return actions.opening(self._settings, problem)

    @staticmethod
    def baseline_label(name: str) -> str | None:
        return name.replace(ALWAYS, "always @", 1) if name.startswith(ALWAYS) else None

    @staticmethod
    def copied_result(result: JsonObject, folder: Path) -> JsonObject:
        # The calls were paid for once, and are counted where they were made.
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
            names, used = [f"`{checked[tag][key]}`" for key in ("tag", "model", "provider")], spent.get(tag, {})
            rows.append([*names, used.get("calls", 0), f"{used.get('cost_usd', 0):.4f}"])
        text = "This model is a router: it writes one action a turn, and these workers give the answers."
        return [CardSection("Workers", text, ["tag", "model", "provider", "calls in RL", "dollars in RL"], rows)]
