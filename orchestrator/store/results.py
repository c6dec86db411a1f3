"""The rows that `results` and the Python API give: sweeps' trials, ranked, with all their figures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import UsageError, near_match
from orchestrator.formatting import finite
from orchestrator.records import Goal, Json, Manifest, TrialRow
from orchestrator.store.figures import LONGEST_LIST, FigureValues, flattened, trial_figures
from orchestrator.store.history import History
from orchestrator.store.layout import Root, SweepPaths
from orchestrator.store.leaderboard import Leaderboard, Row, leaderboards
from orchestrator.store.manifest import current_manifest
from orchestrator.store.metrics import mean_of
from orchestrator.store.whole_sweep import whole_sweep


def result_rows(
    root: Root, names: Sequence[str] = (), metrics: Sequence[str] = (), goal: Goal | None = None
) -> list[Json]:
    """As `results --format json` prints them."""
    return Results.load(root, names, metrics, goal).records()


def standing_manifest(history: History) -> Manifest:
    """Of all the trials that count, whichever launch ran them."""
    manifest = whole_sweep(current_manifest(history.root, history.sweep))
    manifest["average_over"] = history.segments[-1].header["average_over"]  # An earlier release's manifest lacks it.
    return manifest


@dataclass
class Results:
    manifests: list[Manifest]
    """As they are stored, whatever ranks the boards."""
    boards: list[Leaderboard]
    damage: list[str]
    asked: list[str]
    """The figures that were asked for, and the sweeps' own metrics if another ranks."""

    def __post_init__(self) -> None:
        self._figures: dict[str, dict[str, FigureValues]] = {}
        self._completed = {(m["sweep"], t["id"]) for m in self.manifests for t in m["trials"] if t["state"] == "ok"}

    @classmethod
    def load(cls, root: Root, names: Sequence[str], metrics: Sequence[str] = (), goal: Goal | None = None) -> "Results":
        """With a `goal`, the first of `metrics` ranks. No name says whether more is better, so none is guessed."""
        if goal and not metrics:
            raise UsageError(f"--goal says which way to rank by a --metric. Add one: --metric STAGE.KEY --goal {goal}")
        histories = [History.load(root, sweep.name) for sweep in _sweeps(root, names)]
        manifests = [standing_manifest(history) for history in histories]
        own = [manifest["metric"] for manifest in manifests if manifest["metric"] and goal]
        damage = [text for history in histories for text in history.damage]
        results = cls(manifests, [], damage, list(dict.fromkeys([*metrics, *own])))
        for name in metrics:
            results._refuse_unknown(name)
        if goal:
            manifests = [results._ranked_by(manifest, metrics[0], goal) for manifest in manifests]
        overrides = {h.sweep.name: h.segments[-1].header["recipe"]["overrides"] for h in histories}
        results.boards = leaderboards(manifests, overrides)
        return results

    def values(self, row: Row) -> dict[str, list[float]]:
        """Each figure in the row's completed trials or, like its metric, in the others if none has completed."""
        figures, found = self._figures_of(row.sweep), defaultdict(list)
        for trial in [trial for trial in row.trials if (row.sweep, trial) in self._completed] or row.trials:
            for name, value in figures[trial].items():
                found[name].append(value)
        return found

    def records(self) -> list[Json]:
        return [self._record(board, row) for board in self.boards for row in board.rows]

    def _record(self, board: Leaderboard, row: Row) -> Json:
        figures = {name: average(values) for name, values in self.values(row).items()}
        return {
            "rank": row.rank,
            "sweep": row.sweep,
            "trials": row.trials,
            "state": row.state,
            "params": {k: value for k, value in row.values.items() if value is not None or k in board.differing},
            "metric_name": board.metric,
            "goal": board.goal,
            "metric": row.metric,
            "spread": row.spread,
            "n": row.n,
            "gates": {name: row.gates[name] for name in board.gates},
            "seconds": round(row.spending.seconds, 3),
            "gpu_hours": round(row.spending.gpu_hours, 9),
            "cost_usd": finite(row.spending.cost_usd and round(row.spending.cost_usd, 9)),
            "place": row.place,
            "missing": row.missing,
            "launch": row.launch,
            "figures": dict.fromkeys(self.asked) | figures,
        }

    def _figures_of(self, sweep: str) -> dict[str, FigureValues]:
        """Read only when needed, since the plain table has none."""
        if sweep not in self._figures:
            self._figures[sweep] = trial_figures(next(m for m in self.manifests if m["sweep"] == sweep))
        return self._figures[sweep]

    def _ranked_by(self, manifest: Manifest, metric: str, goal: Goal) -> Manifest:
        figures, trials = self._figures_of(manifest["sweep"]), list[TrialRow]()
        for trial in manifest["trials"]:
            value = figures[trial["id"]].get(metric)
            trials.append({**trial, "metric": int(value) if isinstance(value, bool) else value})
        return {**manifest, "metric": metric, "goal": goal, "trials": trials}

    def _refuse_unknown(self, name: str) -> None:
        known = {key: None for m in self.manifests for own in self._figures_of(m["sweep"]).values() for key in own}
        if name in known:
            return
        stage, _, key = name.partition(".")
        results = [s["result"] for m in self.manifests for s in m["stages"] if s["stage"] == stage]
        longer = [other for other in known if other.endswith(f".{name}") or other.startswith(f"{name}.")]
        if results and all(result is None for result in results):
            hint = f" No trial has a result of {stage}."
        elif any(key in flattened(result) for result in results if result):
            hint = f" The results of {stage} have only text, null or a list of over {LONGEST_LIST} there."
        else:
            hint = f" Did you mean {' or '.join(longer[:3])}?" if longer else near_match(name, known)
        raise UsageError(f"--metric: no trial has a figure {name!r}.{hint} `results --format csv` has them all.")


def average(values: list[float]) -> float:
    """Equal values stay as they are, and booleans that differ give the share that is true."""
    return values[0] if len(set(values)) == 1 else mean_of(values)


def _sweeps(root: Root, names: Sequence[str]) -> list[SweepPaths]:
    sweeps = [root.launched_sweep(name) for name in names] or root.sweeps()
    if not sweeps and (archives := root.read_archives()):
        bundle = root.folder / archives[-1]["bundle"]
        raise UsageError(f"The sweeps of {root.folder} were archived. Open the last with --root {bundle}")
    if not sweeps:
        raise UsageError(f"No sweep has been launched in {root.folder}. Is --root right?")
    return list(dict.fromkeys(sweeps))
