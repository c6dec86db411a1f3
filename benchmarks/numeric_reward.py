"""How often the numeric reward agrees with the verdicts that were published with GSM8K."""

import argparse
from pathlib import Path

from workers.data.problem import Problem
from workers.envs.answers import Numeric
from workers.stage.files import read_jsonl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path, help="example_model_solutions.jsonl of openai/grade-school-math")
    agreed = total = 0
    for line, row in enumerate(read_jsonl(parser.parse_args().solutions), 1):
        for name, model in row.items():
            if isinstance(model, dict):
                correct = Numeric().score(Problem("", [], row["ground_truth"]), model["solution"]).correct
                total += 1
                agreed += correct == model["is_correct"]
                if correct != model["is_correct"]:
                    print(f"line {line}, {name}: {correct} for {model['solution'][-60:]!r}")
    print(f"{agreed:,} of {total:,} agree ({agreed / total:.2%})")


if __name__ == "__main__":
    main()
