"""How long one stage would take, from the times of those that are like it."""

import math
import platform
from collections import defaultdict
from dataclasses import astuple, replace
from statistics import median

from orchestrator.plan.plan import Trial
from orchestrator.plan.stage import StageSpec
from orchestrator.records import Json
from orchestrator.run.forecast.likeness import Traits, differences, is_code, lineage, settings_of, traits_of
from orchestrator.run.forecast.timings import Timing, Timings, with_gpus
from orchestrator.run.forecast.work import WorkFile
from orchestrator.run.keys.graph import Graph
from orchestrator.run.keys.growing import Length, split_length
from orchestrator.run.preview_records import Span

_MOST_COMPARED = 20


class Durations:
    def __init__(self, graph: Graph, *, is_local: bool) -> None:
        """`is_local`: the stages would run on this machine."""
        self.assumed: dict[str, None] = {}
        """What differs from the runs that were timed, and is taken not to matter."""
        self.unlike: dict[str, list[str]] = {}
        """By stage with nothing to go by, how its newest result differs."""
        self.from_capped_runs = False
        self.given_too_little: dict[str, None] = {}
        """The stages that were timed on what a cap had shortened."""
        trials = [*graph.plan.trials, *graph.plan.probes]
        self.timings = Timings(graph.binder, {name: spec for trial in trials for name, spec in trial.stages.items()})
        self._graph, self._host = graph, platform.node() if is_local else None
        self._described: dict[int, dict[str, tuple[Json, Traits]]] = defaultdict(dict)

    def seconds(self, trial: Trial, stage: str, grown_from: Length | None = None) -> Span | None:
        """None with nothing to go by. `grown_from` is how far it has come before it starts."""
        if not self.timings.has_any(stage):
            return None
        spec, (identity, traits) = trial.stages[stage], self._describe(trial, stage)
        found = []
        for timing in self.timings.like(spec, traits)[:_MOST_COMPARED]:
            if span := self._scaled(timing, spec, identity, grown_from):
                changes = self._changes(timing, spec, identity)
                found.append((self._remoteness(timing, spec, identity, span), span, changes))
        if not found:
            if newest := self.timings.newest(stage):
                ours = with_gpus(traits, spec.resources.gpus, spec.resources.nodes)
                unlike = differences(ours, self.timings.on_hardware(newest))
                self.unlike.setdefault(stage, unlike or self._other_limits(newest, spec, identity))
            return None
        nearest = min((remoteness, len(changes)) for remoteness, _, changes in found)
        chosen = [(span, changes) for remoteness, span, changes in found if (remoteness, len(changes)) == nearest]
        self.assumed |= dict.fromkeys(change for _, changes in chosen for change in changes)
        is_unbounded, is_capped, _ = nearest[0]
        self.from_capped_runs |= is_capped
        if is_unbounded and is_capped:
            self.given_too_little[stage] = None
        return Span(*map(median, zip(*(astuple(span) for span, _ in chosen), strict=True)))

    def _describe(self, trial: Trial, stage: str) -> tuple[Json, Traits]:
        known = self._described[id(trial)]
        if stage not in known:
            spec = trial.stages[stage]
            needs = {name: self._lineage(trial, name) for name in spec.keyed_needs() if name in trial.stages}
            contents = {item.pattern: item.digest for item in self._graph.binder.contents(spec)}
            identity = spec.identity() | {"contents": contents}
            known[stage] = identity, traits_of(spec, identity, self.timings.caps(stage), needs)
        return known[stage]

    def _lineage(self, trial: Trial, stage: str) -> str:
        spec, node = trial.stages[stage], self._graph.by_trial.get(trial.id, {}).get(stage)
        if spec.from_folder and node and node.binding:
            return str(node.binding.result)
        return lineage(spec, self._describe(trial, stage)[1])

    def _caps(self, spec: StageSpec, identity: Json) -> dict[str, list[str]]:
        """Those that are set. A flag that is off caps nothing."""
        caps, settings = self.timings.caps(spec.name), settings_of(spec, identity)
        return {name: words for name, words in settings.items() if name in caps and not words[0].startswith("--no-")}

    def _other_limits(self, timing: Timing, spec: StageSpec, identity: Json) -> list[str]:
        ours, theirs = settings_of(spec, identity), settings_of(spec, timing.receipt.identity)
        limits = [*sorted(self.timings.caps(spec.name)), *spec.grows]
        return [name for name in limits if ours.get(name) != theirs.get(name)]

    def _changes(self, timing: Timing, spec: StageSpec, identity: Json) -> list[str]:
        theirs, host = timing.receipt.identity, timing.receipt.attempt.host
        settings = [{**settings_of(spec, each), **each.get("env", {})} for each in (identity, theirs)]
        changes = [name for name in differences(*settings) if name not in (*self.timings.caps(spec.name), *spec.grows)]
        files = differences(identity["contents"], theirs.get("contents", {}))
        changes += [f"the edits to {path}" for path in files if is_code(spec, path)]
        return changes + [f"the machine, which was {host}"] * (self._host is not None and host != self._host)

    def _remoteness(self, timing: Timing, spec: StageSpec, identity: Json, span: Span) -> tuple[bool, bool, bool]:
        """A bound is worse than a time, and a time that has to be scaled is worse than one that does not."""
        is_capped = self._caps(spec, identity) != self._caps(spec, timing.receipt.identity)
        return span.most == math.inf, is_capped, bool(self._other_limits(timing, spec, identity))

    def _scaled(self, timing: Timing, spec: StageSpec, identity: Json, grown_from: Length | None) -> Span | None:
        caps, their_caps = self._caps(spec, identity), self._caps(spec, timing.receipt.identity)
        ours, theirs = (split_length(spec, each, spec.grows)[0] for each in (identity, timing.receipt.identity))
        lengths = [ours, theirs, *([grown_from] if grown_from else [])]
        changed = [name for name in spec.grows if any(each.words[name] != ours.words[name] for each in lengths)]
        if (caps and (caps != their_caps or changed)) or (caps != their_caps and not timing.work) or changed[1:]:
            return None
        times = 1.0
        for name in changed:
            times = (ours.value(name) - (grown_from.value(name) if grown_from else 0)) / theirs.value(name)
        if not 0 < times < math.inf:
            return None
        if timing.work:
            span = _by_parts(timing, timing.work, changed, times, without_caps=caps != their_caps)
        else:
            span = _as_a_whole(timing, times)
        return replace(span, most=math.inf) if span and timing.had_too_little and caps != their_caps else span


def _by_parts(timing: Timing, file: WorkFile, changed: list[str], times: float, *, without_caps: bool) -> Span | None:
    if changed and not any(part.grows in changed for part in file.work):
        return None
    fixed = file.fixed_seconds(timing.receipt.attempt.elapsed_seconds or 0)
    parts = (part.time(without_caps=without_caps, times=times if part.grows in changed else 1) for part in file.work)
    return sum(parts, Span.exactly(fixed))


def _as_a_whole(timing: Timing, times: float) -> Span:
    """Nothing says how much of its time was the start, which a longer run does not pay again."""
    attempt = timing.receipt.attempt
    seconds = (attempt.elapsed_seconds or 0) + (attempt.saved_seconds or 0)
    may_have_resumed = attempt.number > 1 and timing.receipt.result.generation == 1
    return Span(seconds * min(1, times), seconds * times, math.inf if may_have_resumed else seconds * max(1, times))
