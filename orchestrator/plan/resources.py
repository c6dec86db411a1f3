"""What a stage asks of a node, and of which cluster. The relay and the guard import this, so it needs no library."""

from dataclasses import dataclass

# The share of an accelerator type that Ray charges for asking.
_ACCELERATOR_SHARE = 0.001


@dataclass(frozen=True)
class Resources:
    cpus: float = 1
    gpus: float = 0
    memory: int = 0
    accelerator: str | None = None
    custom: tuple[tuple[str, float], ...] = ()
    gpu_memory: int = 0
    """If set, `gpus` is 1, and only so many bytes of that card are wanted."""
    nodes: int = 1
    """All the other amounts are for each of them."""

    def describe(self) -> str:
        amounts = self.amounts()
        named = {"gpu_memory" if name == "GPU" and self.gpu_memory else name: amounts[name] for name in amounts}
        each = describe_amounts(named | ({"gpu_memory": self.gpu_memory} if self.gpu_memory else {}))
        return each if self.nodes == 1 else f"{self.nodes} nodes" + (f" with {each} each" if each else "")

    def amounts(self) -> dict[str, float]:
        """Of one node, under Ray's names."""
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
    gpu_memory: int | None
    """Of each card."""
    memory: int | None
    dashboard: bool
    autoscale: bool | None
    """None to ask the cluster."""


def describe_amounts(amounts: dict[str, float]) -> str:
    def describe(name: str, amount: float) -> str:
        if name in ("memory", "gpu_memory"):
            return f"{amount / 1e9:.3g} GB of {'memory' if name == 'memory' else 'a GPU'}"
        if name.startswith("accelerator_type:"):
            return f"accelerator {name.partition(':')[2]}"
        return f"{amount:g} {name}" + ("s" if name in ("CPU", "GPU") and amount != 1 else "")

    return ", ".join(describe(name, amount) for name, amount in amounts.items())
