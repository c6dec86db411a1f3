"""The corpus of training_mode=preference."""

import pytest

from workers import bootstrap, corpus
from workers.data.preferences import kind_of
from workers.data.problem import read_split
from workers.stage.errors import StageError
from workers.stage.files import read_result, write_jsonl


@pytest.fixture
def build(tmp_path):
    def build(rows, rehearsal=None, **settings):
        write_jsonl(tmp_path / "rows.jsonl", rows)
        bootstrap.run(bootstrap.Settings(output_dir=tmp_path, train=[f"{tmp_path}/rows.jsonl"], rehearsal=rehearsal))
        corpus.run(corpus.Settings(data=tmp_path, output_dir=tmp_path / "corpus", preferences=True, **settings))
        return {split: read_split(tmp_path / "corpus", split) for split in corpus.SPLITS}

    return build


def thumbs(count, prompts):
    return [
        {"prompt": f"Question {n % prompts}?", "completion": f"Reply {n}", "label": n % 3 > 0} for n in range(count)
    ]


@pytest.mark.parametrize("settings", [{"rl_rows": 30}, {"disjoint": True}])
def test_the_rows_after_sft_keep_both_labels_and_share_no_prompt_with_those_held_out(build, settings):
    splits = build(thumbs(200, 100), **settings)
    assert 0.3 < sum(kind_of(problem) == "good" for problem in splits["rl"]) / len(splits["rl"]) < 0.8
    asked = {split: {problem.messages[0]["content"] for problem in own} for split, own in splits.items()}
    assert (asked["sft"] | asked["rl"]).isdisjoint(asked["validation"] | asked["test"])


@pytest.mark.parametrize("seed", range(4))
def test_a_small_carved_split_gets_both_labels(build, seed):
    splits = build(thumbs(18, 18), seed=seed)
    assert all({kind_of(problem) for problem in splits[split]} == {"good", "bad"} for split in ("validation", "test"))


@pytest.mark.parametrize(
    ("rehearsal", "advice"), [(None, "preferences.md"), ("support", "task.rehearsal=support_pairs")]
)
def test_data_with_no_preference_is_refused_before_anything_is_trained(build, rehearsal, advice):
    with pytest.raises(StageError, match=f"training rows have neither.*{advice}"):
        build([{"prompt": f"Question {n}?", "completion": "Reply"} for n in range(20)], rehearsal)


@pytest.mark.parametrize("marks", [("Y", "N"), ("👍", "👎"), ("WAHR", "FALSCH")])
def test_labels_that_were_not_read_are_named_and_can_be_asked_for(build, marks, tmp_path):
    marked = [row | {"label": marks[not row["label"]]} for row in thumbs(60, 60)]
    with pytest.raises(StageError, match=r"have neither\. The column label of .* 'label_column: label'"):
        build(marked)
    build([*marked, *({"prompt": f"Pair {n}?", "chosen": "Well", "rejected": "Badly"} for n in range(60))])
    assert "all its replies count as good" in read_result(tmp_path / "corpus")["alerts"][0]

    write_jsonl(tmp_path / "rows.jsonl", marked)
    bootstrap.run(
        bootstrap.Settings(output_dir=tmp_path, train=[{"path": f"{tmp_path}/rows.jsonl", "label_column": "label"}])
    )
    corpus.run(corpus.Settings(data=tmp_path, output_dir=tmp_path / "corpus", preferences=True))
    assert "alerts" not in read_result(tmp_path / "corpus")
    for problem in read_split(tmp_path / "corpus", "rl"):
        assert kind_of(problem) == ("good" if int(problem.messages[0]["content"][9:-1]) % 3 else "bad")
