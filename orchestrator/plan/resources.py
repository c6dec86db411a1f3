"""What a stage asks of a node, and of which cluster. The relay and the guard import this, so it needs no library."""

from dataclasses import dataclass
from typing import Any

from orchestrator.plan.fields import Fields

RESOURCE_FIELDS = ("cpus", "gpus", "memory", "accelerator", "custom")
# Ray's smallest amount, and the share of an accelerator type that it charges for asking.
_SMALLEST = 0.0001
_ACCELERATOR_SHARE = 0.001


@dataclass(frozen=True)
class Resources:
    cpus: float = 1
    gpus: float = 0
    memory: int = 0
    accelerator: str | None = None
    custom: tuple[tuple[str, float], ...] = ()

    @classmethod
    def parse(cls, place: str, mapping: Any) -> "Resources":
        fields = Fields(place, mapping, RESOURCE_FIELDS)
        custom = Fields(f"{place}.custom", fields.values.get("custom"))
        for name in {"CPU", "GPU", "memory"}.intersection(custom.values):
            raise custom.error(name, "a resource of your own; use cpus, gpus or memory")
        return cls(
            cpus=_divisible(fields, "cpus", 1),
            gpus=_divisible(fields, "gpus", 0),
            memory=fields.size("memory") or 0,
            accelerator=fields.text("accelerator"),
            custom=tuple(sorted((name, _divisible(custom, name, 0)) for name in custom.values)),
        )

    def amounts(self) -> dict[str, float]:
        """Under Ray's names."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory, **dict(self.custom)}
        if self.accelerator:
            amounts[f"accelerator_type:{self.accelerator}"] = _ACCELERATOR_SHARE
        return {name: amount for name, amount in amounts.items() if amount}


@dataclass(frozen=True)
class ClusterSettings:
    address: str | None
    """None for an embedded Ray."""
    cpus: int | None
    gpus: int | None
    memory: int | None
    dashboard: bool
    autoscale: bool | None
    """None to ask the cluster."""


def describe_amounts(amounts: dict[str, float]) -> str:
    def describe(name: str, amount: float) -> str:
        if name == "memory":
            return f"{amount / 1e9:.3g} GB of memory"
        if name.startswith("accelerator_type:"):
            return f"accelerator {name.partition(':')[2]}"
        return f"{amount:g} {name}" + ("s" if name in ("CPU", "GPU") and amount != 1 else "")

    return ", ".join(describe(name, amount) for name, amount in amounts.items())


def _divisible(fields: Fields, name: str, default: float) -> float:
    amount = fields.amount(name, default)
    if (amount > 1 and amount % 1) or 0 < amount < _SMALLEST:
        raise fields.error(name, "a whole number, or a fraction of one")
    return amount
