"""Held-out preference accuracy, and the gate that DPO must pass."""

import math
import random
from dataclasses import replace
from statistics import fmean, variance

import pytest

from workers import ablations, baselines, compare, evaluate
from workers.data.problem import Problem, read_split
from workers.evaluation.metrics import paired_gain, preference_metrics
from workers.evaluation.preferences import length_note, with_accuracies
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_jsonl, write_result


def scored(*rows):
    """Each row has a chosen and a rejected (log-probability, tokens), of which one may be None."""
    sides = [zip(("chosen", "rejected"), row, strict=True) for row in rows]
    replies = [{side: {"logprob": own[0], "tokens": own[1]} for side, own in row if own} for row in sides]
    return with_accuracies([{"id": str(n), "too_long": False, "replies": own} for n, own in enumerate(replies)])


def wins(right, of):
    return scored(*[((float(n < right), 1), (0.5, 1)) for n in range(of)])


@pytest.mark.parametrize("sign", [1, -1, 0])
@pytest.mark.parametrize("labels", [False, True])
def test_a_model_that_goes_by_length_alone_or_by_nothing_scores_a_half(sign, labels):
    draw = random.Random(0)
    lengths = [(draw.randint(3, 12), draw.randint(1, 9)) for _ in range(60)]
    assert fmean(chosen > rejected for chosen, rejected in lengths) > 0.6
    pairs = [((sign * chosen, chosen), (sign * rejected, rejected)) for chosen, rejected in lengths]
    rows = scored(*[row for good, bad in pairs for row in ([(good, None), (None, bad)] if labels else [(good, bad)])])
    assert preference_metrics(rows)["preference_accuracy"] == pytest.approx(0.5)
    assert length_note(rows) is None


def test_data_in_which_length_decides_nearly_every_pair_is_named():
    rows = scored(*[((0, 1), (0, 5))] * 20, ((0, 5), (0, 1)))
    assert length_note(rows).endswith("the shorter one, so length alone has a preference accuracy of 0.80")


def test_labels_score_their_auc_with_delongs_error():
    good, bad = [0.9, 0.8, 0.5, 0.4, 0.2] * 30, [0.6, 0.4, 0.1] * 20
    metrics = preference_metrics(scored(*[((x, 1), None) for x in good], *[(None, (x, 1)) for x in bad]))
    beaten = [[(x > y) + (x == y) / 2 for y in bad] for x in good]
    error = math.sqrt(variance(map(fmean, beaten)) / 150 + variance(map(fmean, zip(*beaten, strict=True))) / 60)
    assert metrics["preference_accuracy"] == pytest.approx(0.7)
    assert metrics["preference_accuracy_interval"] == pytest.approx([0.7 - 1.96 * error, 0.7 + 1.96 * error], abs=2e-3)


def test_one_label_alone_compares_nothing_and_a_perfect_score_keeps_an_interval():
    assert preference_metrics(scored(((0, 1), None), ((1, 1), None)))["preference_accuracy"] is None
    assert preference_metrics(wins(10, 10))["preference_accuracy_interval"] == pytest.approx([0.722, 1], abs=1e-3)


@pytest.mark.parametrize(("more", "is_sure"), [(0, False), (4, False), (12, True)])
def test_a_gain_is_sure_only_if_enough_pairs_changed(more, is_sure):
    gain = paired_gain(wins(100, 200), wins(100 + more, 200), "preference_accuracy")
    assert (gain["gain"], gain["interval"][0] > 0) == (pytest.approx(more / 200), is_sure)


@pytest.fixture
def measure(miniature, echo_corpus, echo_sft, tmp_path):
    for split in ("rl", "validation", "test"):
        pairs = (replace(p, rejected=[{"role": "assistant", "content": "zz"}]) for p in read_split(echo_corpus, split))
        write_jsonl(tmp_path / f"corpus/{split}.jsonl", map(Problem.as_row, pairs))

    def run(name, **changes):
        stage, given = (baselines, {}) if name == "base" else (evaluate, {"adapter": echo_sft})
        given |= {"model": miniature(), "corpus": tmp_path / "corpus", "device": "cpu", "output_dir": tmp_path / name}
        given |= {"env": {"reward": "exact"}, "max_tokens": 4, "samples": 0, "preferences": True}
        stage.run(stage.Settings(**given | changes))
        return tmp_path / name

    return run


def test_a_replys_score_is_minus_its_loss_and_replies_are_still_judged(measure):
    losses = [row["loss"] for row in read_jsonl(measure("plain", env={}) / "predictions/test.jsonl")]
    rows = list(read_jsonl((folder := measure("sft")) / "predictions/preferences/test.jsonl"))
    assert [-row["replies"]["chosen"]["logprob"] for row in rows] == pytest.approx(losses, abs=1e-5)
    result = read_result(folder)
    assert (result["preference_accuracy"], result["preference_problems"], result["accuracy"] is None) == (1, 6, False)


def test_dpo_must_beat_sft_and_worse_replies_are_an_alert(measure, tmp_path):
    policies = {name: measure(name) for name in ("base", "sft", "dpo")}
    write_result(tmp_path / "kto", {"recipe": {"loss": "kto"}})

    def compared(**right):
        for name, (preferred, correct) in right.items():
            write_jsonl(policies[name] / "predictions/preferences/validation.jsonl", wins(preferred, 40))
            row = next(read_jsonl(path := policies[name] / "predictions/validation.jsonl"))
            write_jsonl(path, [row | {"id": str(n), "correct": n < correct} for n in range(40)])
        compare.run(compare.Settings(**policies, training=tmp_path / "kto", output_dir=tmp_path / "compare"))
        return read_result(tmp_path / "compare")

    idle = compared(base=(10, 0), sft=(25, 30), dpo=(25, 30))
    assert (idle["improved"], idle["measure"], idle["validation_gain"]) == (False, "preference_accuracy", 0.375)
    assert idle["failures"][0].startswith("the gain in preference accuracy over SFT, +0.000")
    better = compared(dpo=(38, 15))
    assert (better["improved"], better["validation_accuracy_gain_over_sft"]) == (True, -0.375)
    assert [alert.partition(":")[0] for alert in better["alerts"]] == ["KTO surely lowered validation accuracy"]
    ablations.run(ablations.Settings(**policies, output_dir=tmp_path / "ablations"))
    assert read_result(tmp_path / "ablations")["validation_dpo_over_sft"]["gain"] == pytest.approx(13 / 40)

    with pytest.raises(StageError, match=r"evaluate\.preferences=true"):
        compare.run(compare.Settings(dpo=measure("plain", preferences=False), output_dir=tmp_path / "compare"))
