"""The section `cluster.slurm`: what a sweep asks of Slurm."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from orchestrator.errors import UsageError, printable
from orchestrator.plan.allocation import MEBIBYTE
from orchestrator.plan.schema import Seconds, Section, Size, Text, at_least, entries, expecting, read
from orchestrator.plan.spellings import Spelling
from orchestrator.slurm_commands import seconds_in

_GPUS = r"(?:[\w.-]+:)?(\d+)"
_ONE_TASK = "the job runs one task on each node. Set cluster.slurm.nodes and cpus_per_node"
_OWN_OUTPUT = "the job's output goes to slurm-ID.log in the sweep's folder, where a launch follows it"
# The options that the job depends on, or that a setting stands for.
_TAKEN = {
    **{name: f"write cluster.slurm.{name}" for name in ("partition", "account", "time", "nodes")},
    **dict.fromkeys(("gpus-per-node", "gpus", "gpus-per-task", "gpus-per-socket"), "write cluster.slurm.gpus_per_node"),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-socket", "tasks-per-node"), _ONE_TASK),
    **dict.fromkeys(("output", "error", "open-mode"), _OWN_OUTPUT),
    **dict.fromkeys(("export", "export-file"), "stages get the environment of the launch, so export it there"),
    **dict.fromkeys(("wait", "parsable", "quiet"), "a launch follows its job, unless you pass --detach"),
    **dict.fromkeys(("test-only", "help", "usage", "version"), "`plan` shows the job without submitting it"),
    "cpus-per-task": "write cluster.slurm.cpus_per_node",
    "mem": "write cluster.slurm.memory",
    "signal": "write cluster.slurm.lead, the time ahead of the limit at which stages are stopped",
    "array": "one job runs all the trials. For more at once, raise cluster.slurm.nodes or gpus_per_node",
    "chdir": "stages run in the folder of the launch",
    "wrap": "the job runs the sweep",
}
# These are options of their own, although longer ones begin with them.
_WHOLE = ("gres", "cpus-per-gpu", "exclusive", "exclude")
_ONE_OF = (("memory", "options.mem-per-cpu", "options.mem-per-gpu"), ("cpus_per_node", "options.cpus-per-gpu"))


def _minutes(value: Any) -> int:
    """A bare number is minutes, as it is to Slurm."""
    try:
        seconds = seconds_in(str(value)) or (read(Seconds, "", value) if isinstance(value, str) else 0)
    except UsageError:
        seconds = 0
    if not seconds:
        raise ValueError(f"expected a time such as 90m, 4h, 4:00:00 or 2-00:00:00, not {value!r}.")
    return math.ceil(seconds / 60)


def _mebibytes(value: Any) -> int:
    """To Slurm, 64G is 64 GiB, and 0 is all that the node has."""
    try:
        size: int = read(Size, "", re.sub(r"(?i)(?<=\d)([KMGT])$", r"\1iB", value) if isinstance(value, str) else value)
    except UsageError:
        raise ValueError(f"expected a size such as 64G, or 0 for all of a node's, not {value!r}.") from None
    return math.ceil(size / MEBIBYTE)


def _options(given: Any) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for key, value in entries(given).items():
        name = key.replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"{key!r} is not the long name of an sbatch option, such as qos or mail-type.")
        # sbatch takes any start of a name for the name.
        if taken := [name] * (name in _TAKEN) or [own for own in _TAKEN if own.startswith(name) and name not in _WHOLE]:
            raise ValueError(f"{key} cannot be set here: {_TAKEN[taken[0]]}.")
        if isinstance(value, dict) or printable(text := ",".join(map(str, _listed(value)))) != text:
            raise ValueError(f"{key}: expected one line of text, a list, or true, not {value!r}.")
        options[name] = value if isinstance(value, bool) else text
    if options.pop("no-requeue", False):
        options["requeue"] = False
    return options


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _one_line(text: str) -> str:
    if not text or printable(text) != text:
        raise ValueError(f"expected a name, not {text!r}.")
    return text


_Positive = Annotated[StrictInt, at_least(1)]
_Names = Annotated[Text, BeforeValidator(lambda value: ",".join(map(str, _listed(value)))), AfterValidator(_one_line)]
_Gpus = Annotated[Text, expecting("a number, or a type and a number such as a100:4", re.compile(_GPUS).fullmatch)]


class SlurmSettings(Section):
    partition: _Names | None = None
    account: _Names | None = None
    time: Annotated[int, BeforeValidator(_minutes)] | None = None
    """In minutes."""
    nodes: _Positive = 1
    gpus_per_node: _Gpus | None = None
    cpus_per_node: _Positive | None = None
    memory: Annotated[int, BeforeValidator(_mebibytes)] | None = None
    """Of each node, in MiB."""
    lead: Seconds | None = None
    options: Annotated[dict[str, str | bool], BeforeValidator(_options)] = Field(default_factory=dict)

    @property
    def gpus(self) -> int:
        """On each node."""
        return int(self.gpus_per_node.rpartition(":")[2]) if self.gpus_per_node else self.gpus_by_gres

    @property
    def gpus_by_gres(self) -> int:
        items = (re.fullmatch(rf"(?:gres[:/])?gpu(?::{_GPUS}|:\S+)?", item) for item in self._text("gres").split(","))
        return sum(int(item[1] or 1) for item in items if item)

    @property
    def cpus(self) -> int | None:
        """On each node, if the settings say."""
        each = self._text("cpus-per-gpu")
        return self.cpus_per_node or (int(each) * self.gpus if each.isdigit() else None) or None

    @property
    def has_whole_nodes(self) -> bool:
        return self.options.get("exclusive") is True

    @property
    def requeues(self) -> bool:
        return self.options.get("requeue") is not False

    def _text(self, option: str) -> str:
        return value if isinstance(value := self.options.get(option), str) else ""


def refuse_conflicts(slurm: SlurmSettings, gpus: int | None, spellings: Iterable[Spelling]) -> None:
    """`gpus` is `cluster.gpus`."""
    if slurm.gpus_per_node and slurm.gpus_by_gres:
        raise UsageError("cluster.slurm: gpus_per_node and options.gres both ask for GPUs. Keep one of them.")
    given = {f"options.{name}" for name, value in slurm.options.items() if value is not False}
    given |= {name for name in ("memory", "cpus_per_node") if getattr(slurm, name) is not None}
    for rivals in _ONE_OF:
        if len(named := [name for name in rivals if name in given]) > 1:
            raise UsageError(f"cluster.slurm: sbatch takes only one of {' and '.join(named)}. Keep one of them.")
    if gpus and gpus > slurm.gpus and not slurm.has_whole_nodes:
        raise UsageError(
            f"cluster.gpus is {gpus}, but the job asks Slurm for {slurm.gpus}. Set cluster.slurm.gpus_per_node={gpus}."
        )
    # YAML reads 4:00:00 as 14400, which would be ten days.
    for spelling in spellings:
        if spelling.key.startswith("cluster.slurm.") and spelling.doubt == "number":
            raise UsageError(spelling.advice())
