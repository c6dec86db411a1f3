"""Set the base, SFT and RL policies side by side, greedy and sampled, from their saved predictions."""

from itertools import combinations
from typing import Any

from workers.evaluation.figures import sampled_figures, split_figures, truncation_note
from workers.evaluation.predictions import (
    KEY_PREFIXES,
    leading_measure,
    paired_gain,
    read_evaluation,
    read_predictions,
    trivial_labels,
)
from workers.evaluation.settings import ComparisonSettings
from workers.evaluation.wording import GAIN_LABELS, figures_table, number, table
from workers.stage.command import main
from workers.stage.files import replacing, write_result


class Settings(ComparisonSettings):
    pass


def run(settings: Settings) -> None:
    splits = {split: _ablate(settings, split) for split in KEY_PREFIXES}
    text = "\n\n".join(f"## {split}\n\n{_tables(ablation)}" for split, ablation in splits.items())
    print(text)
    with replacing(settings.output_dir / "ablations.md") as file:
        file.write(f"# Ablations\n\nIntervals are 95%. Gains are paired by problem.\n\n{text}\n")
    # Flat, because the manifest leaves out a figure that is large.
    result: dict[str, Any] = {"measure": splits["test"]["measure"]}
    for split, ablation in splits.items():
        result |= {KEY_PREFIXES[split] + name: own for name, own in (ablation["policies"] | ablation["gains"]).items()}
    write_result(settings.output_dir, result)


def _ablate(settings: Settings, split: str) -> dict[str, Any]:
    folders, rows, policies = settings.policies(), {}, {}
    trivial = trivial_labels(read_evaluation(settings.base) if settings.base else ())
    for name in trivial:
        if settings.base and (own := read_predictions(settings.base, split, name)):
            rows[name], policies[name] = own, split_figures(own)
    for name, folder in folders.items():
        recipe = read_evaluation(folder)["recipe"]
        limit = min(filter(None, (recipe["max_tokens"], recipe["token_cap"])))
        rows[name] = own = read_predictions(folder, split)
        policies[name] = split_figures(own) | {"note": truncation_note(own, limit)}
        if own := read_predictions(folder, split, "sampled"):
            rows[f"{name}_sampled"] = own
            policies[f"{name}_sampled"] = split_figures(own) | sampled_figures(own)
            policies[f"{name}_sampled"]["note"] = truncation_note(own, limit)

    final = list(folders)[-1]
    pairs = [(old + way, new + way) for way in ("", "_sampled") for old, new in combinations(folders, 2)]
    pairs += [(name, final) for name in trivial] + [(f"{name}_sampled", name) for name in folders]
    measure = leading_measure(rows[final])
    gains = {
        f"{new}_over_{old}": paired_gain(rows[old], rows[new], measure) for old, new in pairs if {old, new} <= {*rows}
    }
    return {"measure": measure, "policies": policies, "gains": gains}


def _tables(ablation: dict[str, Any]) -> str:
    gains = [
        [name.replace("_", " "), gain["problems"], number(gain["gain"], gain["interval"], signed=True)]
        for name, gain in ablation["gains"].items()
    ]
    policies = figures_table({name.replace("_", " "): own for name, own in ablation["policies"].items()})
    header = ["comparison", "problems", GAIN_LABELS[ablation["measure"]]]
    return f"{policies}\n\n{table(header, gains)}" if gains else policies


if __name__ == "__main__":
    main(Settings, run, __doc__)
