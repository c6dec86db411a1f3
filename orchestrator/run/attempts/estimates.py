"""How long stages are likely to take, from the times on record."""

from collections import defaultdict
from statistics import fmean, median

from orchestrator.run.keys.graph import Node
from orchestrator.store.database import mean_seconds_by_stage
from orchestrator.store.history import History
from orchestrator.store.layout import ResultId


class DurationEstimates:
    """A trial's own last time for the stage, or else its mean in this sweep, or in the root, or the median stage's."""

    def __init__(self, history: History) -> None:
        self._by_trial: dict[tuple[str, str], float] = {}
        times: dict[str, list[float]] = defaultdict(list)
        for attempt in history.attempts(last_is_live=True):
            if attempt.reason is None and attempt.log and attempt.elapsed_seconds is not None and not attempt.service:
                stage = ResultId.parse(attempt.result).stage
                times[stage].append(attempt.elapsed_seconds)
                self._by_trial.update(((trial, stage), attempt.elapsed_seconds) for trial in attempt.run_ids)
        self._by_stage = mean_seconds_by_stage(history.root) | {stage: fmean(times[stage]) for stage in times}
        self._typical = median(self._by_stage.values()) if self._by_stage else 1.0

    def seconds(self, node: Node) -> float:
        stage = node.spec.name
        return self._by_trial.get((node.trials[0], stage), self._by_stage.get(stage, self._typical))
