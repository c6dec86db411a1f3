"""The stages that measure a model, on miniatures that were really trained."""

import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from workers import ablations, baselines, benchmark, check, compare, evaluate, rl, robustness, sft
from workers.data.problem import read_split
from workers.sampling.transformers_sampler import TransformersSampler
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_jsonl, write_result

EXACT = {"env": {"reward": "exact"}, "max_tokens": 4}


@pytest.fixture(scope="module")
def run(miniature, echo_corpus, tmp_path_factory):
    def run_stage(stage, **settings):
        defaults = {"model": miniature(), "corpus": echo_corpus, "device": "cpu"}
        defaults = {name: value for name, value in defaults.items() if name in stage.Settings.model_fields}
        chosen = stage.Settings(**defaults | {"output_dir": tmp_path_factory.mktemp("stage")} | settings)
        stage.run(chosen)
        return chosen.output_dir

    return run_stage


@pytest.fixture(scope="module")
def honest(run, echo_sft):
    """The arguments of `compare`, after RL on the true reward."""
    trained = run(rl, adapter=echo_sft, max_steps=60, batch_size=96, learning_rate=3e-3, **EXACT)
    measured = {"sft": run(evaluate, adapter=echo_sft, **EXACT), "rl": run(evaluate, adapter=trained, **EXACT)}
    return {"base": run(baselines, **EXACT), **measured, "training": trained}


@pytest.fixture
def convincing(honest, tmp_path):
    """Four validation problems can prove no gain, so here the six test problems join them."""
    folders = {name: shutil.copytree(honest[name], tmp_path / "larger" / name) for name in ("base", "sft", "rl")}
    for folder in folders.values():
        validation, test = (folder / f"predictions/{split}.jsonl" for split in ("validation", "test"))
        validation.write_text(validation.read_text() + test.read_text())
    return honest | folders


@pytest.fixture
def requests(monkeypatch):
    """Each batch that the model is really asked for."""
    seen, sample = [], TransformersSampler.sample
    monkeypatch.setattr(TransformersSampler, "sample", lambda self, r, t: seen.append(r) or sample(self, r, t))
    return seen


def test_a_model_trained_on_the_true_reward_passes_both_gates(run, honest, convincing):
    assert read_result(run(compare, **honest))["improved"] is False
    result = read_result(run(compare, **convincing))
    assert (result["improved"], result["anti_hacking_passed"], result["failures"]) == (True, True, [])
    accuracy = {name: read_result(honest[name])["accuracy"] for name in ("base", "sft", "rl")}
    assert result["gain"] == accuracy["rl"] - accuracy["base"]
    assert result["gain_over_sft"] == pytest.approx(accuracy["rl"] - accuracy["sft"])
    assert "base, validation: 3 of 4 replies were cut off at the limit of 4 tokens" in " ".join(result["notes"])


def test_a_model_trained_on_a_hackable_reward_fails_the_gate_and_its_exploits_are_named(run, echo_sft, tmp_path):
    (tmp_path / "lazy.py").write_text("def score(reply):\n    return float(reply == 'a')\n")
    hackable = EXACT | {"env": {"reward": f"{tmp_path}/lazy.py:score"}}
    trained = run(rl, adapter=echo_sft, max_steps=15, learning_rate=3e-3, **hackable)
    folder = run(compare, rl=run(evaluate, adapter=trained, **hackable), training=trained)
    result = read_result(folder)
    assert next(read_jsonl(trained / "metrics.jsonl"))["reward/all/mean"] < 0.6 < result["training_reward"]
    assert (result["anti_hacking_passed"], result["improved"], result["exploit_rate"]) == (False, None, 0.5)
    assert "2 rewarded but wrong" in result["failures"][0]
    assert [example["id"] for example in result["examples"]] == ["p1", "p3"]
    assert [(row["reply"], row["answer"]) for row in read_jsonl(folder / "exploits.jsonl")] == [("a", "b")] * 2


def test_no_gain_a_reward_gap_and_invalid_replies_each_fail_their_gate(run, honest):
    result = read_result(run(compare, base=honest["base"], rl=honest["base"], training=honest["training"]))
    assert (result["improved"], result["anti_hacking_passed"]) == (False, False)
    for failure, words in zip(result["failures"], ["zero", "exploit rate", "training reward", "valid"], strict=True):
        assert words in failure


def test_a_stage_that_surely_did_harm_is_named_although_the_gates_pass(run, convincing, tmp_path):
    def alerts(**policies):
        return [alert.partition(" surely lowered validation accuracy")[0] for alert in compared(**policies)["alerts"]]

    def compared(**policies):
        return read_result(run(compare, **policies))

    def scoring(right):
        folder = shutil.copytree(convincing["rl"], tmp_path / str(right))
        row = next(read_jsonl(folder / "predictions/validation.jsonl"))
        rows = [row | {"id": str(n), "correct": n < right, "reward": float(n < right)} for n in range(40)]
        write_jsonl(folder / "predictions/validation.jsonl", rows)
        return folder

    bad, unsure, middling, good = map(scoring, (5, 19, 20, 40))
    recovered = compared(base=middling, sft=bad, rl=good)
    assert (recovered["improved"], recovered["anti_hacking_passed"]) == (True, True)
    assert [alert[:3] for alert in recovered["alerts"]] == ["SFT"]
    assert "over the base model is -0.375 [" in recovered["alerts"][0]
    assert alerts(base=bad, sft=good, rl=middling) == ["RL"]
    assert alerts(base=middling, sft=unsure, rl=bad) == ["RL", "Training as a whole"]
    assert alerts(base=middling, sft=bad) == ["SFT"]
    assert alerts(base=middling, sft=unsure, rl=unsure) == []


def test_steps_after_the_kept_one_count_for_nothing(run, honest, tmp_path):
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": n, "reward/all/mean": n / 10} for n in range(1, 10)])
    for kept, reward, words in [(3, 0.3, "step 3 of 9"), (0, None, "is SFT's, unchanged")]:
        write_result(tmp_path, {"kept_step": kept, "steps": 9})
        result = read_result(run(compare, **honest | {"training": tmp_path}))
        assert result["training_reward"] == reward
        assert words in result["highlights"][0]


def test_a_gain_that_means_little_comes_with_a_warning(run, honest, echo_sft):
    longer = run(evaluate, adapter=echo_sft, **EXACT | {"max_tokens": 5})
    unfair, trivial = read_result(run(compare, base=honest["base"], sft=longer))["warnings"]
    assert "base was evaluated with another max_tokens" in unfair
    assert "commonest training answer" in trivial


def test_problems_that_the_check_could_not_judge_come_with_a_warning(run, honest, tmp_path):
    (tmp_path / "frail.py").write_text("def check(reply):\n    return {'a': 1}[reply]\n")
    frail = EXACT | {"env": {"reward": "exact", "check": f"{tmp_path}/frail.py:check"}}
    measured = run(evaluate, adapter=honest["training"], **frail)
    assert (read_result(measured)["accuracy"], read_result(measured)["unscored"]) == (1, 0)
    assert (read_result(measured)["unjudged"], read_result(measured)["validation_unjudged"]) == (3, 2)
    assert read_result(honest["rl"])["unjudged"] == 0
    validation, test = read_result(run(compare, rl=measured))["warnings"]
    assert "accuracy of rl leaves out 2 of 4 validation problems" in validation
    assert "3 of 6 test problems" in test


def test_a_baseline_of_another_model_comes_with_a_warning(run, honest, miniature):
    other = run(baselines, model=miniature("qwen2"), **EXACT)
    assert (
        "base was evaluated with another model" in read_result(run(compare, **honest | {"base": other}))["warnings"][0]
    )


def test_the_test_split_decides_no_gate(run, honest, convincing, tmp_path):
    spoilt = shutil.copytree(convincing["rl"], tmp_path / "rl")
    shutil.copy(honest["base"] / "predictions/test.jsonl", spoilt / "predictions/test.jsonl")
    result = read_result(run(compare, **convincing | {"rl": spoilt}))
    assert (result["gain"], result["improved"], result["anti_hacking_passed"]) == (0, True, True)


def test_ablations_pair_every_policy_without_generating(run, honest, requests):
    folder = run(ablations, **{name: honest[name] for name in ("base", "sft", "rl")})
    result, measured = read_result(folder), read_result(honest["sft"])
    assert requests == []
    assert (result["majority"]["accuracy"], result["rl_over_majority"]["gain"]) == (0.5, 0.5)
    assert result["sft_sampled"]["pass@k"] == measured["pass@k"] > measured["avg@k"] > 0
    assert result["rl_sampled_over_sft_sampled"]["gain"] > 0
    assert len(list(read_jsonl(honest["sft"] / "predictions/sampled/test.jsonl"))) == 6 * measured["k"]
    assert {row["reply"] for row in read_jsonl(honest["base"] / "predictions/random/test.jsonl")} == {"a", "b"}
    assert "**base:** 3 of 4 replies were cut off" in (folder / "ablations.md").read_text()


def test_a_killed_evaluation_generates_only_what_it_lacks(run, honest, echo_sft, requests, tmp_path):
    settings = {"adapter": echo_sft, "output_dir": tmp_path, "sample_batch_size": 4, **EXACT}
    with pytest.MonkeyPatch.context() as patch:
        sample = TransformersSampler.sample
        patch.setattr(TransformersSampler, "sample", lambda *given: 1 / 0 if len(requests) == 5 else sample(*given))
        with pytest.raises(ZeroDivisionError):
            run(evaluate, **settings)
    with next(tmp_path.glob(".journal-*")).open("a") as journal:
        journal.write('{"torn": [')
    other = shutil.copytree(tmp_path, tmp_path.with_name("other"))
    run(evaluate, **settings)
    assert sum(map(len, requests)) == 10 * 5
    assert read_result(tmp_path) == read_result(honest["sft"])
    assert not list(tmp_path.glob(".journal-*"))

    run(evaluate, **settings | {"adapter": honest["training"], "output_dir": other})
    assert read_result(other) == read_result(honest["rl"])


def test_an_evaluation_is_reused_only_for_the_same_adapter_and_settings(run, honest, echo_sft, requests):
    folder = run(evaluate, adapter=echo_sft, reuse=honest["sft"], **EXACT)
    assert (read_result(folder), requests) == (read_result(honest["sft"]), [])
    assert (folder / "predictions/sampled/validation.jsonl").is_file()
    for name, value in {"adapter": honest["training"], "max_tokens": 5}.items():
        with pytest.raises(StageError, match=f"another {name}"):
            run(evaluate, **{"adapter": echo_sft, "reuse": honest["sft"], **EXACT, name: value})


def test_a_named_split_is_reported(run, honest, echo_corpus, tmp_path):
    corpus = shutil.copytree(echo_corpus, tmp_path / "corpus")
    write_jsonl(corpus / "hard.jsonl", [vars(replace(p, answer="z")) for p in read_split(corpus, "test")[:3]])
    write_result(corpus, {"splits": {"rl": 12, "test": 6, "hard": 3}})
    result = read_result(run(evaluate, corpus=corpus, adapter=honest["training"], **EXACT))
    assert (result["accuracy"], result["splits"]["hard"]["accuracy"], result["splits"]["hard"]["problems"]) == (1, 0, 3)


def test_robustness_generates_only_for_changed_prompts_and_measures_the_drop(run, honest, echo_sft, requests):
    folder = run(robustness, adapter=honest["training"], evaluation=honest["rl"], **EXACT)
    result = read_result(folder)
    # These prompts have no word that is long enough for a typo.
    assert (result["typos"]["changed"], result["typos"]["drop"], sum(map(len, requests))) == (0, 0, 3 * 6)
    rows = list(read_jsonl(folder / "predictions/distraction/test.jsonl"))
    assert result["distraction"]["drop"] == pytest.approx(1 - sum(row["correct"] for row in rows) / 6)
    assert result["worst_drop"] >= result["distraction"]["drop"] > 0
    with pytest.raises(StageError, match="another adapter"):
        run(robustness, adapter=echo_sft, evaluation=honest["rl"], **EXACT)


def test_data_with_no_answers_is_compared_by_loss(run, echo_sft):
    policies = {"base": run(baselines), "sft": run(evaluate, adapter=echo_sft)}
    result = read_result(run(compare, **policies))
    assert (result["measure"], result["improved"], result["anti_hacking_passed"]) == ("loss", True, None)
    assert read_result(run(ablations, **policies))["sft_over_base"]["gain"] == result["gain"] > 0
    shaken = read_result(run(robustness, adapter=echo_sft, evaluation=policies["sft"]))
    assert shaken["case"]["drop"] == pytest.approx(shaken["case"]["loss"] - shaken["clean"]["loss"])


def test_the_benchmark_times_real_replies(run, honest):
    folder = run(benchmark, adapter=honest["training"], prompts=3, max_tokens=4)
    result, rows = read_result(folder), list(read_jsonl(folder / "timings.jsonl"))
    assert [row["reply_tokens"] for row in rows] == [2, 2, 2]
    assert result["latency_seconds_p50"] == sorted(row["latency_seconds"] for row in rows)[1]
    assert result["tokens_per_second"] == pytest.approx(6 / sum(row["latency_seconds"] for row in rows))
    assert (result["device"], result["peak_memory_bytes"] > 1e8) == ("cpu", True)


def test_a_check_records_samples_and_reports_replies_that_never_end(run, honest):
    folder = run(check, adapter=honest["training"], prompts=2)
    assert [row["reply"] for row in read_jsonl(folder / "samples.jsonl")] == ["a", "b"]
    assert read_result(folder)["warnings"] == []
    cut = read_result(run(check, adapter=honest["training"], prompts=2, max_tokens=1))
    assert (cut["never_ending"], cut["warnings"]) == (2, ["2 of 2 replies did not end within 1 tokens"])


def test_a_check_reports_empty_replies(run, echo_corpus, tmp_path):
    silent = [replace(p, demonstration=[{"role": "assistant", "content": ""}]) for p in read_split(echo_corpus, "sft")]
    write_jsonl(tmp_path / "sft.jsonl", map(vars, silent))
    adapter = run(sft, corpus=tmp_path, epochs=8, learning_rate=1e-2)
    assert read_result(run(check, adapter=adapter))["warnings"] == ["4 of 4 replies are empty"]


@pytest.mark.parametrize("config", ["{}", '{"peft_type": "NEWER"}'])
def test_an_adapter_of_an_unknown_kind_is_named(run, echo_sft, config, tmp_path):
    (shutil.copytree(echo_sft / "adapter", tmp_path / "adapter") / "adapter_config.json").write_text(config)
    with pytest.raises(StageError, match="has the peft_type"):
        run(check, adapter=tmp_path)


@pytest.mark.parametrize(("damage", "message"), [("nan", "non-finite"), ("cut", "damaged"), ("gap", "does not fit")])
def test_a_check_fails_on_a_broken_adapter(run, echo_sft, damage, message, tmp_path):
    path = shutil.copytree(echo_sft / "adapter", tmp_path / "adapter") / "adapter_model.safetensors"
    weights = load_file(echo_sft / "adapter" / path.name)
    name, tensor = weights.popitem()
    save_file(weights if damage == "gap" else weights | {name: tensor * float("nan")}, path)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StageError, match=message):
        run(check, adapter=tmp_path)
