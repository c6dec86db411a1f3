"""Two trials' answers to the same problems, from the `predictions/` of a stage that both have."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from orchestrator.records import Json, StageRow
from orchestrator.store.metrics import is_number, value_at, whole_lines
from orchestrator.store.paired import Difference, paired_difference
from orchestrator.store.predictions import ProblemScores, is_score, prediction_files, prediction_rows, scores_behind

_SCORES = ("correct", "reward", "score")


@dataclass(frozen=True)
class Answers:
    """One trial's, by problem."""

    path: Path
    scores: dict[str, dict[str, float]]
    """By field."""
    replies: dict[str, int | None]
    """A hash of each problem's first reply, if it has one."""
    skipped: int
    """Lines that are no JSON object with an `id`."""

    @classmethod
    def read(cls, path: Path) -> "Answers":
        scores: dict[str, dict[str, list[float]]] = {field: defaultdict(list) for field in _SCORES}
        replies: dict[str, int | None] = {}
        with path.open("rb") as file:
            skipped = sum(bool(line.strip()) for line in whole_lines(file))
        for problem, row in prediction_rows(path):
            skipped -= 1
            replies.setdefault(problem, hash(row["reply"]) if isinstance(row.get("reply"), str) else None)
            for field in _SCORES:
                if is_score(row.get(field)):
                    scores[field][problem].append(row[field])
        means = {field: {problem: fmean(own) for problem, own in rows.items()} for field, rows in scores.items()}
        return cls(path, means, replies, skipped)

    def rows(self, problems: Collection[str]) -> dict[str, Json]:
        """Read again, since whole conversations are too large to keep."""
        found: dict[str, Json] = {}
        for problem, row in prediction_rows(self.path):
            if problem in problems:
                found.setdefault(problem, row)
            if len(found) == len(problems):
                break
        return found


@dataclass(frozen=True)
class Comparison:
    stage: str
    file: str
    answers: tuple[Answers, Answers]
    shared: list[str]
    """The problems that both have."""
    measure: str | None
    """The sweep's metric if it is a mean over these problems, or else the field that both have."""
    values: dict[str, tuple[float, float]]
    """Of the measure, by problem."""

    @property
    def unshared(self) -> int:
        return len(self.answers[0].replies.keys() ^ self.answers[1].replies.keys())

    def verdicts(self) -> dict[str, tuple[float, float]]:
        """Whether each is right. Empty unless that is a plain yes or no."""
        pairs = _paired(*(own.scores["correct"] for own in self.answers))
        return pairs if all(value in (0, 1) for pair in pairs.values() for value in pair) else {}

    def other_replies(self) -> list[str]:
        pairs = {problem: {own.replies[problem] for own in self.answers} for problem in self.shared}
        return [problem for problem, hashes in pairs.items() if len(hashes - {None}) > 1]

    def difference(self) -> Difference | None:
        """The second's less the first's."""
        if len(self.values) < 2:
            return None
        first, second = zip(*self.values.values(), strict=True)
        return paired_difference([second], [first])


def compare_answers(
    first: Mapping[str, StageRow], second: Mapping[str, StageRow], metric: str | None
) -> Comparison | None:
    """In the stage that ranks or, if that saves no predictions, in the last one that does."""
    ranking, _, metric_key = (metric or "").partition(".")
    for name in dict.fromkeys([ranking, *reversed(list(first))]):
        stages = [own[name] for own in (first, second) if name in own and own[name]["state"] == "ok"]
        folders = [Path(stage["path"]) for stage in stages if stage["path"]]
        if len(folders) < 2 and name == ranking and name:
            return None  # An earlier stage's answers are not those that the ranking is about.
        if len(folders) < 2:
            continue
        key = metric_key if name == ranking else ""
        ours = _behind(stages[0], key, None)
        theirs = ours and _behind(stages[1], key, ours)
        files = [path.relative_to(folders[0]).as_posix() for path in prediction_files(folders[0], key)]
        for file in [ours.file] if ours else files:
            if (folders[1] / file).is_file():
                answers = Answers.read(folders[0] / file), Answers.read(folders[1] / file)
                shared = [problem for problem in answers[0].replies if problem in answers[1].replies]
                measures = {metric: _paired(ours.by_problem, theirs.by_problem)} if ours and theirs else {}
                measures |= {field: _paired(*(own.scores[field] for own in answers)) for field in _SCORES}
                measure = next((measure for measure, values in measures.items() if values), None)
                return Comparison(name, file, answers, shared, measure, measures.get(measure, {}))
    return None


def _behind(stage: StageRow, key: str, like: ProblemScores | None) -> ProblemScores | None:
    value = value_at(stage["result"], key)
    return scores_behind(Path(stage["path"] or ""), key, value, like) if key and is_number(value) else None


def _paired(first: dict[str, float], second: dict[str, float]) -> dict[str, tuple[float, float]]:
    return {problem: (value, second[problem]) for problem, value in first.items() if problem in second}
