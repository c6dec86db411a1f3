"""The stages that pay workers, on a miniature that has learned the form of the router's actions."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.orchestrator.harness import until
from tests.workers.provider import HANG, completion, running_provider
from workers import baselines, benchmark, check, compare, demonstrate, evaluate, rl, robustness, sft
from workers.envs.router.env import RouterEnv
from workers.envs.router.settings import RewardWeights
from workers.methods.rl.actor import Actor
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result

CALL = 0.0003
KEY = "sk-0123456789abcdef"
RL = {"batch_size": 12, "rollouts_per_example": 4, "learning_rate": 1e-4, "max_tokens": 12}
REPORT_KEYS = "config rewards epochs api peak_vram_gb gpu version stopped_early stop_reason"
CONFIG_KEYS = """group_size lr epochs max_steps_per_traj temperature temp_start temp_end clip_grad question_batch
    rft_accept_exact_only rft_diversity_boost rft_diversity_threshold rft_force_diverse_rollouts"""


def own_name(request):
    """The echo corpus has the answers a and b, so each worker is right on half of it."""
    return completion(f"Answer: {request['model']}")


def router(provider, **changes):
    workers = {name: provider.worker(model=name, **changes).model_dump() for name in "ab"}
    return {"workers": workers, "max_steps_per_traj": 3}


@pytest.fixture(scope="session")
def adapter(miniature, echo_corpus, tmp_path_factory):
    shown, folder = tmp_path_factory.mktemp("shown"), tmp_path_factory.mktemp("router_sft")
    with running_provider() as provider:
        provider.otherwise = own_name
        demonstrate.run(demonstrate.Settings(corpus=echo_corpus, router=router(provider), output_dir=shown))
        assert read_result(shown)["cost_usd"] == pytest.approx(CALL * len(provider.requests))
    training = {"epochs": 30, "batch_size": 6, "learning_rate": 1e-2}
    sft.run(sft.Settings(model=miniature(), corpus=shown, output_dir=folder, device="cpu", **training))
    return folder


@pytest.fixture
def settings(provider, miniature, echo_corpus, adapter, tmp_path, monkeypatch):
    provider.otherwise = own_name
    monkeypatch.setenv("MY_KEY", KEY)

    def make(stage, name="out", **changes):
        given = {"model": miniature(), "corpus": echo_corpus, "output_dir": tmp_path / name, "device": "cpu"}
        given |= {"env": {"reward": "exact", "router": router(provider, api_key_env="MY_KEY")}, "max_tokens": 12}
        given |= {} if stage is baselines else {"adapter": adapter}
        return given | (RL if stage is rl else {}) | changes

    return make


@pytest.fixture
def run(settings):
    def run_stage(stage, name="out", **changes):
        given = stage.Settings(**settings(stage, name, **changes))
        stage.run(given)
        return given.output_dir

    return run_stage


def metrics(folder):
    return list(read_jsonl(folder / "metrics.jsonl"))


def report(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(("method", "level"), [("rft", 0), ("grpo", 1)])
def test_rl_on_the_router_logs_each_term_and_reports_the_costs_of_each_epoch(run, provider, capsys, method, level):
    folder = run(rl, method=method, epochs=1.5, temp_start=1.2, temp_end=0.7, max_async_level=level)
    rows, reported = metrics(folder), report(folder)
    assert [row["epoch"] for row in rows] == [1, 1, 1, 1, 2, 2]
    assert [row["temperature"] for row in rows] == pytest.approx([1.2, 1.1, 1.0, 0.9, 0.8, 0.7])
    for row in rows:
        assert sum(row[f"metrics/all/{name}"] for name in RewardWeights.model_fields) == pytest.approx(
            row["reward/all/mean"]
        )
        assert row["progress/unscored"] == 0
    assert any(row["grad_norm"] for row in rows)
    assert any(row["stop_condition/all/max_turns"] and row["metrics/all/max_step"] < 0 for row in rows)

    assert set(REPORT_KEYS.split()) <= reported.keys()
    assert set(CONFIG_KEYS.split()) <= reported["config"].keys()
    assert [reported[key] for key in ("gpu", "peak_vram_gb", "stopped_early")] == [None, None, False]
    first, second = reported["epochs"]
    assert second["accuracy"] == pytest.approx(50 * (rows[4]["accuracy/all"] + rows[5]["accuracy/all"]))
    for tag in "ab":
        calls = sum(request["model"] == tag for request in provider.requests)
        own = [part["api"][f"@{tag}"] for part in (first, second, reported)]
        assert own[0]["calls"] + own[1]["calls"] == own[2]["calls"] == calls
        assert (own[2]["in_tok"], own[2]["out_tok"], own[2]["model"]) == (100 * calls, 10 * calls, tag)
    assert read_result(folder)["cost_usd"] == rows[-1]["cost_usd"] == pytest.approx(CALL * len(provider.requests))
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert KEY.encode() not in stored + "".join(capsys.readouterr()).encode()


def test_dollars_spent_between_the_last_checkpoint_and_a_kill_count_against_the_limit(run, provider, tmp_path):
    def answer(request):
        """In step 4, copies the folder as a kill would leave it, and ends the attempt."""
        if (tmp_path / "first/metrics.jsonl").read_text().count("\n") < 3:
            return own_name(request)
        with copying:
            if not (tmp_path / "out").exists():
                shutil.copytree(tmp_path / "first", tmp_path / "out")
        return 401, {}

    provider.otherwise, copying = answer, threading.Lock()
    given = {"max_steps": 50, "checkpoint_steps": 2, "max_cost_usd": 69.5 * CALL, "api": {"concurrency": 1}}
    with pytest.raises(StageError, match="refused the key"):
        run(rl, "first", **given)
    rows = metrics(tmp_path / "out")
    assert rows[1]["cost_usd"] < rows[2]["cost_usd"]
    first_attempt = round(rows[2]["cost_usd"] / CALL)

    answered = []
    provider.otherwise = lambda request: answered.append(request) or own_name(request)
    folder = run(rl, **given)
    calls = first_attempt + len(answered)
    result = read_result(folder)
    # Each of the two workers may have had a call under way when the limit was reached.
    assert calls == report(folder)["api"]["_total"]["calls"] in (70, 71)
    assert result["cost_usd"] == metrics(folder)[-1]["cost_usd"] == pytest.approx(CALL * calls)
    assert (result["stopped_early"], result["steps"]) == (True, len(metrics(folder)))
    assert result["stop_reason"].startswith("COST LIMIT: $0.021")
    assert (folder / "adapter/adapter_model.safetensors").is_file()


@pytest.mark.parametrize("max_steps", [2, 3])
def test_a_step_that_the_limit_cuts_short_is_no_plateau_and_a_resume_remembers_it(
    run, provider, tmp_path, monkeypatch, max_steps
):
    def answer(request):
        is_dear = (tmp_path / "out/metrics.jsonl").read_text() != ""
        return completion("Answer: a", (10**6, 1)) if is_dear else own_name(request)

    provider.otherwise = answer
    given = {"max_steps": max_steps, "checkpoint_steps": 1, "max_cost_usd": 1, "api": {"concurrency": 1}}
    given |= {"plateau_patience": 1, "plateau_min_delta": 100}
    with monkeypatch.context() as patch:
        patch.setattr("workers.methods.rl.reinforcement.write_report", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(rl, **given)
    folder = run(rl, **given)
    assert 0 < metrics(folder)[-1]["progress/unscored"] < RL["batch_size"]
    assert (read_result(folder)["steps"], report(folder)["stop_reason"][:10]) == (2, "COST LIMIT")


@pytest.fixture
def grow(run, tmp_path):
    """Runs RL in a copy of a finished folder, as the orchestrator does for a higher limit."""

    def run_in_a_copy(folder, name="grown", **changes):
        shutil.copytree(folder, tmp_path / name)
        return run(rl, name, **changes)

    return run_in_a_copy


def weights(folder):
    return (folder / "adapter/adapter_model.safetensors").read_bytes()


def steps(folder):
    return [row["step"] for row in metrics(folder)]


def history(folder):
    return [row | {"run_id": None} for row in metrics(folder)]


def checkpoints(folder):
    return [path.name for path in folder.glob("checkpoints/*")]


def run_record(folder):
    return json.loads((folder / "run.json").read_text())["run"]


def test_a_higher_limit_goes_on_from_where_the_money_ran_out(run, grow, provider):
    given = {"max_steps": 8, "checkpoint_steps": 1, "api": {"concurrency": 1}}
    first = run(rl, max_cost_usd=19.5 * CALL, **given)
    second = grow(first, "second", max_cost_usd=44.5 * CALL, **given)
    assert len(provider.requests) in (45, 46)
    for folder in (first, second):
        assert read_result(folder)["stopped_early"]
        assert checkpoints(folder) == [f"step-{steps(folder)[-1]:08d}.pt"]
    last = grow(second, "last", **given)
    for earlier, later in ((first, second), (second, last)):
        assert history(later)[: len(history(earlier))] == history(earlier) != history(later)
        assert {row["run_id"] for row in metrics(later)} == {run_record(later)["id"]} != {run_record(earlier)["id"]}
    result = read_result(last)
    assert (steps(last), checkpoints(last)) == ([1, 2, 3, 4, 5, 6, 7, 8], ["step-00000008.pt"])
    assert (result["stop_reason"], report(last)["stopped_early"], result["recipe"]["max_cost_usd"]) == (
        None,
        False,
        None,
    )
    assert result["cost_usd"] == pytest.approx(CALL * len(provider.requests))
    assert run_record(last)["status"] == "COMPLETED"


def test_a_run_stopped_between_steps_goes_on_to_the_weights_and_cost_of_an_unbroken_one(run, grow):
    """The stopped run saves its best weights, and must go on from its last."""
    given = {"max_steps": 4, "learning_rate": 1e-3, "keep": "best", "validation": {"interval": 4}}
    unbroken = run(rl, "unbroken", **given)
    stopped = run(rl, max_cost_usd=metrics(unbroken)[2]["cost_usd"], **given)
    assert [read_result(stopped)[key] for key in ("steps", "kept_step")] == [2, 0]
    grown = grow(stopped, **given)
    for name in ("step", "loss", "entropy", "cost_usd", "val/avg@1"):
        assert [row.get(name) for row in metrics(grown)] == [row.get(name) for row in metrics(unbroken)]
    assert (weights(grown), read_result(grown)) == (weights(unbroken), read_result(unbroken))


@pytest.mark.slow
def test_more_steps_pay_only_for_those_steps_and_cost_what_a_straight_run_does(run, grow, provider):
    straight, shorter = run(rl, "straight", max_steps=3), run(rl, max_steps=2)
    grown = grow(shorter, max_steps=3)
    assert (weights(grown), read_result(grown), report(grown)) == (
        weights(straight),
        read_result(straight),
        report(straight),
    )
    assert 2 * read_result(grown)["cost_usd"] == pytest.approx(CALL * len(provider.requests))


def test_a_run_that_goes_on_and_is_killed_shows_no_result_and_resumes(run, settings, provider, tmp_path):
    stopped = run(rl, max_steps=4, max_cost_usd=5.5 * CALL)
    grown, calls = shutil.copytree(stopped, tmp_path / "grown"), len(provider.requests)
    argv = [sys.executable, "-m", "workers.rl"]
    for name, value in settings(rl, "grown", max_steps=4, max_cost_usd=1).items():
        argv += ["--" + name.replace("_", "-"), json.dumps(value) if isinstance(value, dict) else str(value)]
    provider.otherwise = lambda request: HANG
    with subprocess.Popen(argv) as process:
        try:
            while len(provider.requests) == calls:
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.1)
        finally:
            process.kill()
    assert not {"result.json", "report.json", "artifact.json", "adapter"} & {path.name for path in grown.iterdir()}
    assert run_record(grown)["status"] == "RUNNING"

    provider.otherwise = own_name
    run(rl, "grown", max_steps=4, max_cost_usd=1)
    assert (steps(grown), read_result(grown)["stopped_early"]) == ([1, 2, 3, 4], False)
    assert history(grown)[0] == history(stopped)[0]


@pytest.mark.parametrize("ending", [{"max_steps": 2}, {"plateau_patience": 1, "plateau_min_delta": 100}])
def test_a_higher_limit_pays_nothing_for_a_run_that_had_money_left(run, grow, provider, ending):
    first = run(rl, max_cost_usd=1, **ending)
    calls, result = len(provider.requests), read_result(first)
    grown = grow(first, max_cost_usd=2, **ending)
    assert (len(provider.requests), weights(grown), metrics(grown)) == (calls, weights(first), metrics(first))
    assert read_result(grown) == result | {"recipe": result["recipe"] | {"max_cost_usd": 2}}
    assert (run_record(grown)["run_config"]["max_cost_usd"], checkpoints(grown)) == (2, checkpoints(first))


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["absent", "damaged"])
def test_without_a_checkpoint_a_higher_limit_starts_afresh_and_says_so(run, grow, lose):
    stopped = run(rl, max_steps=2, max_cost_usd=5.5 * CALL)
    lose(*stopped.glob("checkpoints/*"))
    fresh, grown = run(rl, "fresh", max_steps=2, max_cost_usd=1), grow(stopped, max_steps=2, max_cost_usd=1)
    result = read_result(grown)
    assert "started afresh" in result.pop("highlights")[0]
    assert result.pop("started_afresh") is True
    assert (result, weights(grown), steps(grown)) == (read_result(fresh), weights(fresh), [1, 2])
    assert (grown / "calls.earlier.jsonl").read_text() == (stopped / "calls.jsonl").read_text()


def test_a_limit_that_is_higher_but_spent_stops_again_and_a_lower_one_is_refused(run, grow, provider):
    provider.otherwise = lambda request: completion("Answer: a", (10**6, 1))
    stopped = run(rl, max_cost_usd=1)
    calls, grown = len(provider.requests), grow(stopped, max_cost_usd=1.5)
    assert (len(provider.requests), weights(grown), checkpoints(grown)) == (
        calls,
        weights(stopped),
        checkpoints(stopped),
    )
    assert read_result(grown)["stop_reason"].endswith("max_cost_usd is 1.5.")
    with pytest.raises(StageError, match="another max_cost_usd"):
        run(rl, max_cost_usd=0.5)


def test_a_higher_limit_pays_only_for_the_evaluation_that_a_cut_last_step_missed(run, grow):
    given = {"max_steps": 1, "validation": {"interval": 1}, "api": {"concurrency": 1}}
    stopped = run(rl, max_cost_usd=metrics(run(rl, "unbroken", **given))[0]["cost_usd"] + CALL, **given)
    grown = grow(stopped, **given)
    assert (metrics(stopped)[-1]["val/avg@1"], read_result(stopped)["stopped_early"]) == (None, True)
    assert metrics(grown)[-1]["val/avg@1"] is not None
    assert metrics(grown)[-1]["progress/unscored"] == metrics(stopped)[-1]["progress/unscored"] > 0
    assert (steps(grown), weights(grown), read_result(grown)["stopped_early"]) == ([0, 1], weights(stopped), False)


def test_episodes_that_were_paid_for_ahead_are_trained_on_before_the_limit_stops_the_run(run, provider, monkeypatch):
    update_weights = Actor.update_weights

    def once_sampling_has_spent_it_all(self, version):
        until(lambda: not version or self.resources.exhausted())
        update_weights(self, version)

    limit = read_result(run(rl, "one_step", max_steps=1))["cost_usd"] + 1.5 * CALL
    monkeypatch.setattr(Actor, "update_weights", once_sampling_has_spent_it_all)
    folder = run(rl, max_async_level=2, max_cost_usd=limit, api={"concurrency": 1})
    assert [row["progress/unscored"] > 0 for row in metrics(folder)] == [False, True]


def test_episodes_that_run_ahead_of_a_plateau_pay_for_no_further_call(run, provider, monkeypatch):
    step_all, stop, stopped, calls_before = RouterEnv.step_all, Actor.stop, threading.Event(), []

    def held_in_the_third_round(self, turns):
        if not any("step" in message for message in turns[0][1]):
            calls_before.append(len(provider.requests))
        if len(calls_before) == 3:
            stopped.wait()
        return step_all(self, turns)

    def stop_once_held(self):
        until(lambda: len(calls_before) == 3)
        stop(self)
        stopped.set()

    monkeypatch.setattr(RouterEnv, "step_all", held_in_the_third_round)
    monkeypatch.setattr(Actor, "stop", stop_once_held)
    folder = run(rl, max_async_level=1, plateau_patience=1, plateau_min_delta=100)
    assert read_result(folder)["stop_reason"].startswith("REWARD PLATEAU")
    assert len(provider.requests) == calls_before[2] > 0


def test_an_environment_with_a_reward_of_its_own_is_routed_too(run, provider):
    folder = run(rl, max_steps=1, environments={"own": {"args": {"reward": "numeric"}}})
    assert metrics(folder)[0]["metrics/own/step_cost"] < 0
    assert provider.requests


def test_a_limit_that_the_first_validation_uses_up_still_leaves_an_adapter(run, grow):
    given = {"max_steps": 1, "validation": {"interval": 1}, "keep": "best", "api": {"concurrency": 1}}
    folder = run(rl, max_cost_usd=CALL / 2, **given)
    assert [read_result(folder)[key] for key in ("steps", "stopped_early", "best_step")] == [0, True, None]
    assert report(folder)["epochs"][0]["api"]["_total"]["calls"] in (1, 2)
    assert (folder / "adapter/adapter_model.safetensors").is_file()
    assert checkpoints(folder) == ["step-00000000.pt"]
    grown = grow(folder, **given)
    assert (steps(grown), history(grown)[0], read_result(grown)["best_step"]) == ([0, 1], history(folder)[0], 1)


def test_a_key_that_stops_working_fails_the_stage_and_its_metrics_tell_what_it_spent(run, provider, tmp_path):
    provider.script, provider.otherwise = [completion("Answer: a")] * 2, lambda request: (401, {"error": KEY})
    env = {"reward": "exact", "router": router(provider, api_key_env="MY_KEY")}
    env["router"]["workers"].pop("b")
    with pytest.raises(StageError, match="refused the key"):
        run(rl, env=env, api={"concurrency": 1})
    assert metrics(tmp_path / "out")[-1]["cost_usd"] == pytest.approx(2 * CALL)
    assert KEY not in (tmp_path / "out/run.json").read_text()


def test_the_baselines_always_call_each_worker_on_the_same_problems(run, provider, tmp_path):
    base = run(baselines, "base", samples=0)
    result = read_result(base)
    for tag in "ab":
        rows = list(read_jsonl(base / f"predictions/always_{tag}/test.jsonl"))
        assert [row["id"] for row in rows] == [row["id"] for row in read_jsonl(base / "predictions/test.jsonl")]
        assert ({row["reply"] for row in rows}, result[f"always_{tag}"]["accuracy"]) == ({tag}, 0.5)
    assert (result["majority"]["accuracy"], result["cost_usd"]) == (0.5, pytest.approx(20 * CALL))

    final = run(evaluate, "final", samples=0)
    assert read_result(final)["cost_usd"] == metrics(final)[-1]["cost_usd"] > 0
    assert read_result(run(evaluate, "copy", samples=0, reuse=final))["cost_usd"] == 0
    perturbed = run(robustness, "perturbed", evaluation=final, perturbations=["case"])
    paid = [read_result(folder)["cost_usd"] for folder in (base, final, perturbed)]
    assert (min(paid) > 0, sum(paid)) == (True, pytest.approx(CALL * len(provider.requests)))
    compare.run(compare.Settings(base=base, sft=final, output_dir=tmp_path / "compare"))
    assert "the model is not surely better than always @b" in read_result(tmp_path / "compare")["warnings"]


def test_an_evaluation_over_its_limit_fails_and_goes_on_when_that_is_raised(run, provider, tmp_path):
    options = {"samples": 0, "sample_batch_size": 1}
    with pytest.raises(StageError, match=r"Raise evaluate\.max_cost_usd"):
        run(baselines, max_cost_usd=6.5 * CALL, **options)
    assert metrics(tmp_path / "out")[-1]["cost_usd"] == pytest.approx(7 * CALL)
    assert read_result(run(baselines, **options))["cost_usd"] == pytest.approx(20 * CALL)
    assert len(provider.requests) == 20


def test_the_checks_and_the_benchmark_start_episodes_as_the_env_does_and_call_no_worker(run, provider, monkeypatch):
    monkeypatch.delenv("MY_KEY")
    samples = list(read_jsonl(run(check, "check") / "samples.jsonl"))
    assert all("Workers: @a, @b." in sample["prompt"] for sample in samples)
    assert read_result(run(benchmark, prompts=1))["mean_prompt_tokens"] > len("Workers: @a, @b.") + 100
    assert provider.requests == []
