"""Says in words which of a sweep's axes mattered, and by how much."""

import re

from orchestrator.formatting import counted, finite, names_in_short
from orchestrator.records import TrialRow
from orchestrator.report.blocks import Block, Findings, Note
from orchestrator.report.effects import Effect, Effects, Run, matched_effects, searched_effects
from orchestrator.report.sweep import Sweep

_SEED = re.compile(r"(.*[._])?seed")
_FEWEST_SEARCHED = 8


def effect_blocks(sweep: Sweep) -> list[Block]:
    manifest, is_search = sweep.manifest, bool(sweep.manifest.get("search"))
    trials = manifest["trials"]
    if is_search and (halving := manifest.get("halving")) and halving["rounds"]:
        # Only the first round gives every suggestion the same budget.
        first = set(halving["rounds"][0]["trials"])
        trials = [trial for trial in trials if trial["id"] in first]
    runs = [
        Run(trial["params"], value, sweep.result_id(trial["id"]))
        for trial in trials
        if trial["state"] == "ok" and (value := finite(trial["metric"])) is not None
    ]
    named = (axis for run in runs for axis in run.params if _SEED.fullmatch(axis))
    seeds = list(dict.fromkeys([*manifest.get("average_over", ()), *named]))
    found = (searched_effects if is_search else matched_effects)(runs, seeds)
    if not (found.effects or found.entangled):
        return []
    if is_search and len(runs) < _FEWEST_SEARCHED:
        return [Note(f"It takes {_FEWEST_SEARCHED} completed trials of a search to say which axes mattered.")]
    say = _searched if is_search else _matched
    findings = [say(effect, manifest["metric"] or "", manifest["goal"] == "max") for effect in found.effects]
    findings += [
        (f"Nothing can be said of {_listed(axes)}.", f"It never changes alone, but with {names_in_short(others)}.")
        for axes, others in found.entangled.items()
    ]
    # The scatter that a search is judged by includes that of seeds.
    noise = _noise(found, seeds, manifest["metric"] or "") if found.noise or not is_search else ""
    notes = [noise, _left_out(trials, len(runs))]
    if is_search:
        whose = "the first round's trials" if trials is not manifest["trials"] else "trials"
        notes.append(
            f"A search changes all axes at once, so these compare groups of {whose}. "
            "Where it tried two values together, one axis may get the other's credit."
        )
    return [Findings(findings), Note(" ".join(filter(None, notes)))]


def _matched(effect: Effect, metric: str, higher_wins: bool) -> tuple[str, str]:
    who, differences = _listed(effect.axes), effect.differences
    if not any(differences):
        return f"{who} made no difference.", f"Trials that differ only there have the same {metric}."
    verdict = {
        True: f"{who} mattered, by {effect.size:.3g}.",
        False: f"{who}: {effect.size:.3g} on average, which seeds alone could give.",
        None: f"{who} moved {metric} by {effect.size:.3g}{' on average' if differences[1:] else ''}.",
    }[effect.is_beyond_chance]
    if effect.is_reversed:
        verdict = f"{who} mattered, by {effect.reach:.3g}, in a direction that depends on the other axes."
    better, worse = _ends(effect, higher_wins)
    words = f"{better} beats {worse}"
    if differences[1:]:
        wins, low, high = sum(each > 0 for each in differences), f"{min(differences):.3g}", f"{max(differences):.3g}"
        words += f" in {wins:,} of {len(differences):,} comparisons with all else equal"
        words += f", by {low} each time." if low == high else f". Its lead runs from {low} to {high}."
    else:
        words += " in the one comparison with all else equal."
    if min(differences) < 0 and not effect.is_reversed:
        words += " Which is better changes with the other axes, or by chance."
    if effect.is_beyond_chance or effect.is_reversed:
        words += " That is more than seeds alone would give."
    return verdict, words + _together(effect)


def _searched(effect: Effect, metric: str, higher_wins: bool) -> tuple[str, str]:
    who, (better, worse) = _listed(effect.axes), _ends(effect, higher_wins)
    verdict = (
        f"{who} went with a difference of {effect.size:.3g}" if effect.is_beyond_chance else f"{who}: no clear effect"
    )
    chance = {
        True: "That is more than the scatter within the groups would give.",
        False: "The scatter within the groups could give that.",
        None: "The groups have no scatter to judge that by.",
    }[effect.is_beyond_chance]
    words = f"The mean {metric} is {effect.size:.3g} better with {better} than with {worse}. {chance}"
    return f"{verdict}.", words + _together(effect)


def _ends(effect: Effect, higher_wins: bool) -> tuple[str, str]:
    """The better values, and the worse."""
    high, low = (
        ", ".join(f"{axis}={label}" for axis, label in zip(effect.axes, labels, strict=True))
        for labels in (effect.high, effect.low)
    )
    return (high, low) if higher_wins else (low, high)


def _listed(axes: tuple[str, ...]) -> str:
    return f"{', '.join(axes[:-1])} and {axes[-1]} together" if axes[1:] else axes[0]


def _together(effect: Effect) -> str:
    return " These axes only ever change together, so their effects cannot be told apart." if effect.axes[1:] else ""


def _noise(found: Effects, seeds: list[str], metric: str) -> str:
    if not found.noise:
        return (
            "No setting has run twice, so the noise between seeds is unknown, and may be as large as any of these. "
            "To measure it, add an axis of seeds and name it in sweep.average_over."
        )
    if not found.noise.deviation:
        return f"Changing {', '.join(seeds)} alone never changed {metric}. Check that it reaches the stages."
    return (
        f"Noise: changing {', '.join(seeds)} alone gives {metric} a standard deviation of {found.noise.deviation:.3g}."
    )


def _left_out(trials: list[TrialRow], counted_runs: int) -> str:
    if not (left := len(trials) - counted_runs):
        return ""
    hidden = any(trial["state"] in ("failed", "pruned") for trial in trials)
    return f"Left out: {counted(left, 'trial')} without a final figure." + (
        " Values that fail or are pruned may be worse than they look here." * hidden
    )
