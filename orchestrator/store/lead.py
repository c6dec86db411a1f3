"""Whether a sweep's winner is surely ahead of the others, from what the ranking's stage saved for each problem."""

from pathlib import Path

from orchestrator.records import Lead, Manifest, Rival
from orchestrator.store.paired import paired_difference
from orchestrator.store.predictions import ProblemScores, prediction_files, scores_behind
from orchestrator.store.ranking import Group, ranked_groups, stages_by_trial

# This is read at the end of every launch.
_MOST_BYTES = 256_000_000
_LEAST_SHARED = 0.9


class _UnknownError(Exception):
    """Says why two settings cannot be compared."""


def lead_of(manifest: Manifest) -> Lead | None:
    """None if the winner has no rival."""
    groups = ranked_groups(manifest)
    if len(groups) < 2:
        return None
    reader, rivals = _Reader(manifest), list[Rival]()
    for group in groups[1:]:
        trials = [trial["id"] for trial in group.scored]
        try:
            rivals.append(_compared(reader.winner(groups[0]), reader.runs(group), trials, manifest["goal"] == "max"))
        except _UnknownError as why:
            rivals.append({"trials": trials, "verdict": "unknown", "why": str(why)})
    source = reader.first
    return {"file": source and source.file, "field": source and source.field, "rivals": rivals}


def _compared(ours: list[ProblemScores], theirs: list[ProblemScores], trials: list[str], higher_wins: bool) -> Rival:
    runs = [run.by_problem for run in (*ours, *theirs)]
    shared = [problem for problem in runs[0] if all(problem in run for run in runs)]
    if len(shared) < max(2, _LEAST_SHARED * max(map(len, runs))):
        raise _UnknownError("they have too few problems in common")
    values = [[run[problem] if higher_wins else -run[problem] for problem in shared] for run in runs]
    lead = paired_difference(values[: len(ours)], values[len(ours) :])
    return {
        "trials": trials,
        "verdict": "behind" if lead.is_sure and lead.mean > 0 else "close",
        "lead": lead.mean,
        "interval": [lead.low, lead.high],
        "problems": len(shared),
        "runs": [len(ours), len(theirs)],
    }


class _Reader:
    def __init__(self, manifest: Manifest) -> None:
        self.first: ProblemScores | None = None
        self._stage, _, self._key = (manifest["metric"] or "").partition(".")
        self._stages = stages_by_trial(manifest["stages"])
        self._room = _MOST_BYTES
        self._winner: list[ProblemScores] | str | None = None

    def winner(self, group: Group) -> list[ProblemScores]:
        if self._winner is None:
            try:
                self._winner = self.runs(group)
            except _UnknownError as why:
                self._winner = str(why)
        if isinstance(self._winner, str):
            raise _UnknownError(self._winner)
        return self._winner

    def runs(self, group: Group) -> list[ProblemScores]:
        """Seeds that share the stage are one run."""
        if group.missing:
            raise _UnknownError("a group is incomplete")
        if self._room < 0:
            raise _UnknownError(f"only {_MOST_BYTES // 10**6} MB of predictions are read, the best trials' first")
        folders = {self._stages[trial["id"]][self._stage]["path"]: trial["metric"] for trial in group.scored}
        return [self._scores(Path(folder or ""), metric or 0) for folder, metric in folders.items()]

    def _scores(self, folder: Path, metric: float) -> ProblemScores:
        try:
            if not prediction_files(folder, self._key):
                raise _UnknownError(f"{self._stage} saved no figure for each problem in predictions/")
            if not (scores := scores_behind(folder, self._key, metric, like=self.first)):
                raise _UnknownError(f"no figure in the predictions/ of {self._stage} has {self._key} as its mean")
            self._room -= (folder / scores.file).stat().st_size
        except OSError as error:
            raise _UnknownError(f"the predictions/ of {self._stage} cannot be read: {error.strerror}") from None
        self.first = self.first or scores
        return scores
