"""What a finished run says of short batches, of having learned nothing, and of tokens that the teacher missed."""

from statistics import fmean

from workers.methods.rl.settings import RlSettings
from workers.stage.files import read_log


def shortfall_notes(settings: RlSettings, *, is_explained: bool) -> list[str]:
    """`is_explained`: an alert on the reward says already why nothing might have been learned."""
    notes = []
    filled = _column(settings, "pre_filters/all/filled") if settings.filter != "none" else []
    if short := sum(share < 1 for share in filled):
        notes.append(
            f"In {short} of {len(filled)} steps, too few groups passed rl.filter={settings.filter} before the rounds "
            f"or the budget ran out: batches were {fmean(filled):.0%} full on average. Raise rl.max_sampling_rounds, "
            "or check that the task is neither too easy nor too hard"
        )
    if set(_column(settings, "grad_norm")) == {0} and not (notes or is_explained):
        notes.append(
            "No step had anything to learn from, so RL changed nothing: every episode had no advantage, or was left "
            "out, as by rl.mask_truncated or rl.method=rft. Read the replies in rollouts/"
        )
    covered = _column(settings, "teacher_coverage") if settings.teacher_context else []
    if covered and min(covered) < 1:
        notes.append(
            f"The teacher scored {fmean(covered):.1%} of the sampled tokens. For the rest, a field of "
            "rl.teacher_context was empty, or the context pushed them beyond rl.max_length"
        )
    return notes


def _column(settings: RlSettings, name: str) -> list[float]:
    return [row[name] for row in read_log(settings.output_dir / "metrics.jsonl") if row.get(name) is not None]
