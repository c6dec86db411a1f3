import json

import pytest

from workers import baselines, bootstrap, check, corpus, evaluate, sft
from workers.stage.command import parse
from workers.stage.errors import StageError
from workers.stage.files import read_result


def test_plain_text_is_trained_and_measured_whole_and_refuses_a_reward(miniature, tmp_path):
    def run(command, *flags):
        folder = tmp_path / command.__name__
        command.run(parse(command.Settings, [*map(str, flags), "--output-dir", str(folder)]))
        return folder

    path = tmp_path / "notes.jsonl"
    path.write_text("".join(json.dumps({"text": f"Note {n:02}: " + "fog " * 10 + "."}) + "\n" for n in range(10)))
    model = ["--model", miniature(), "--corpus", run(corpus, "--data", run(bootstrap, "--train", path))]
    model += ["--max-length", 32]
    trained = run(sft, *model)
    # 50 bytes and an end token make two windows, which share one token.
    assert {name: read_result(trained)[name] for name in ("rows", "rows_too_long")} == {"rows": 16, "rows_too_long": 0}
    assert read_result(trained)["totals"]["tokens"] == 8 * 52
    measured = read_result(run(evaluate, *model, "--adapter", trained))
    assert (measured["too_long"], 4 < measured["loss"] < 7) == (0, True)
    checked = read_result(run(check, *model, "--adapter", trained, "--max-tokens", 2))
    assert (checked["never_ending"], [words for words in checked["warnings"] if "did not end" in words]) == (1, [])
    with pytest.raises(StageError, match="plain text has no prompt"):
        run(baselines, *model, "--env", '{"reward": "exact"}')
