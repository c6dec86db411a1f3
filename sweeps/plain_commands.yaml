# Your own commands, with no model: fit a line by gradient descent at three learning rates.
# The commands are written out here so that the sweep runs from any folder. Yours would be `cmd: [python, train.py]`.
lr: 0.1
steps: 200

sweep:
  params:
    lr: [0.001, 0.01, 0.1]
  metric: train.loss
  goal: min

stages:
  prepare:   # the same in every trial, so it runs once
    cmd:
      - python
      - -c
      - |
        import json, pathlib, sys
        points = [(x / 10, 3 * x / 10 + 1) for x in range(-20, 21)]
        pathlib.Path(sys.argv[1], "points.json").write_text(json.dumps(points))
      - ${out:}

  train:
    cmd:
      - python
      - -c
      - |
        import argparse, json, pathlib
        parser = argparse.ArgumentParser()
        parser.add_argument("--data", type=pathlib.Path)
        parser.add_argument("--learning-rate", type=float)
        parser.add_argument("--steps", type=int)
        parser.add_argument("--output-dir", type=pathlib.Path)
        args = parser.parse_args()
        points = json.loads((args.data / "points.json").read_text())
        slope = offset = 0.0
        with open(args.output_dir / "metrics.jsonl", "w") as metrics:
            for step in range(1, args.steps + 1):
                errors = [(x, slope * x + offset - y) for x, y in points]
                loss = sum(error**2 for _, error in errors) / len(points)
                slope -= args.learning_rate * 2 * sum(x * error for x, error in errors) / len(points)
                offset -= args.learning_rate * 2 * sum(error for _, error in errors) / len(points)
                print(json.dumps(dict(step=step, total_steps=args.steps, loss=loss)), file=metrics)
        print("y =", round(slope, 3), "x +", round(offset, 3))
        (args.output_dir / "result.json").write_text(json.dumps(dict(loss=loss)))
    args:
      data: ${out:prepare}
      learning_rate: ${lr}
      steps: ${steps}
      output_dir: ${out:}
    timeout: 1m
