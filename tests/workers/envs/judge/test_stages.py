"""The stages that pay a judge, on a miniature."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from tests.workers.envs.judge.stand_in import running_judge
from tests.workers.provider import completion
from workers import evaluate, rl
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result

CALL = 0.0003
RL = {"batch_size": 8, "rollouts_per_example": 4, "learning_rate": 1e-4, "temperature": 3.0}


@pytest.fixture
def settings(miniature, echo_corpus, echo_sft, tmp_path):
    def make(stage, judge, args=None, name="out", **changes):
        rubric = {"right": "exact", "kind": {"use": "judge", "args": judge.args(**args or {})}}
        given = {"model": miniature(), "corpus": echo_corpus, "adapter": echo_sft, "output_dir": tmp_path / name}
        given |= {"env": {"reward": rubric}, "max_tokens": 4, "device": "cpu", "api": {"concurrency": 1}}
        return stage.Settings(**given | (RL if stage is rl else {}) | changes)

    return make


def asked(*judges):
    return [json.dumps(request["messages"]) for judge in judges for request in judge.requests]


def test_rl_stops_at_its_limit_and_goes_on_with_the_judge_at_another_address(settings, judge, tmp_path):
    rl.run(settings(rl, judge, max_steps=2, max_cost_usd=2.5 * CALL))
    result = read_result(tmp_path / "out")
    assert (result["steps"], result["stop_reason"][:10], len(judge.requests)) == (1, "COST LIMIT", 3)
    with running_judge() as moved:
        rl.run(settings(rl, moved, max_steps=2))
    result, rows = read_result(tmp_path / "out"), list(read_jsonl(tmp_path / "out/metrics.jsonl"))
    assert (result["steps"], result["stopped_early"], rows[0]["cost_usd"]) == (2, False, pytest.approx(3 * CALL))
    assert result["cost_usd"] == pytest.approx(CALL * len(asked(judge, moved)))
    assert 0 < rows[1]["metrics/all/kind"] < 1


def test_an_evaluation_fails_at_its_limit_and_resumes_elsewhere_without_paying_again(settings, judge, tmp_path):
    with pytest.raises(StageError, match=r"Raise evaluate\.max_cost_usd"):
        evaluate.run(settings(evaluate, judge, samples=0, max_cost_usd=1.5 * CALL))
    with running_judge() as moved:
        evaluate.run(settings(evaluate, moved, samples=0))
    result = read_result(tmp_path / "out")
    assert (result["unscored"], result["validation_unscored"], len(judge.requests)) == (0, 0, 2)
    assert len(set(asked(judge, moved))) == len(asked(judge, moved)) == result["api"]["kind"]["calls"] > 2

    evaluate.run(settings(evaluate, judge, name="copy", samples=0, reuse=tmp_path / "out"))
    copied = read_result(tmp_path / "copy")
    assert (copied["mean_reward"], copied["cost_usd"]) == (result["mean_reward"], 0)


def test_an_evaluation_fails_if_its_reward_or_its_check_gives_no_verdict_at_all(settings, judge):
    judge.otherwise = lambda request: completion("Lovely!")
    with pytest.raises(StageError, match=r"none of 4 .* unreadable verdict"):
        evaluate.run(settings(evaluate, judge, samples=0))
    env = {"reward": "exact", "check": {"use": "judge", "args": judge.args()}}
    with pytest.raises(StageError, match="no verdict on any of 4"):
        evaluate.run(settings(evaluate, judge, samples=0, env=env))


def test_only_a_judge_with_prices_can_be_limited_or_keeps_a_validated_run_from_growing(settings, judge):
    unpriced, validated = {"price_in": None, "price_out": None}, {"validation": {"interval": 2}}
    for stage in (rl, evaluate):
        with pytest.raises(ValidationError, match="cannot limit kind, which has no prices"):
            settings(stage, judge, unpriced, max_cost_usd=1)
    assert "last evaluation" in settings(rl, judge, **validated).growth.obstacle
    assert settings(rl, judge, unpriced, **validated).growth.obstacle is None


@pytest.mark.slow
def test_a_sweep_whose_only_reward_is_a_service_ranks_by_its_score_and_grows_at_another_address(project):
    rows = ({"messages": [{"role": "user", "content": f"Hi {n}"}, {"role": "assistant", "content": f"Hello, {n}!"}]}
            for n in range(40))  # fmt: skip
    project.write("chats.jsonl", "\n".join(map(json.dumps, rows)))
    off = ("check_sft", "check_rl", "benchmark", "merge", "report", "publish", "ablations", "baselines")
    project.sweep(f"""
        defaults: [/pipeline: posttrain, /model: smollm2_135m, /task: custom, _self_]
        task:
          train: chats.jsonl
          rehearsal: null
          reward: judge
          reward_args: {{url: "${{service:judge}}", rubric: "Is it kind?", price_in: 2, price_out: 10}}
        services:
          judge:
            cmd: [python, -m, tests.workers.envs.judge.stand_in, "${{port:}}"]
            resources: {{cpus: 0}}
        rl: {{batch_size: 8, rollouts_per_example: 4}}
        evaluate: {{samples: 0}}
        robustness: {{perturbations: [case]}}
        stages: {json.dumps({name: {"enabled": False} for name in off})}
        cluster: {{cpus: 1, dashboard: false}}
    """)
    launch = ["+sweep=s", "budget=rehearsal", "router.api.concurrency=3"]
    project.run(*launch, "rl.max_steps=1", env={"HF_HUB_OFFLINE": "1"})
    manifest, evaluated = project.manifest(), project.stage("evaluate")["result"]
    assert (manifest["metric"], evaluated["validation_accuracy"]) == ("evaluate.validation_mean_reward", None)
    assert (manifest["trials"][0]["rank"], manifest["trials"][0]["metric"]) == (1, evaluated["validation_mean_reward"])
    compared = project.stage("compare")["result"]
    assert (compared["measure"], compared["warnings"]) == ("mean_reward", [])
    first = project.stage("rl")["result"]

    only_rl = ["stages.evaluate.enabled=false"]
    project.run(*launch, *only_rl, "rl.max_steps=2", env={"HF_HUB_OFFLINE": "1"})
    assert sorted(row["stage"] for row in project.rows() if row["segment"] == 2) == ["judge", "rl"]
    earlier, later = ([row["args"][row["args"].index(f) + 1] for f in ("--env", "--api")] for row in project.rows("rl"))
    assert (earlier[0] != later[0], json.loads(later[1])["concurrency"]) == (True, 3)
    grown = project.stage("rl")["result"]
    assert (grown["steps"], grown["api"]["judge"]["calls"]) == (2, first["api"]["judge"]["calls"] + 8)
    assert "step 1/" not in Path(project.stage("rl")["log"]).read_text()
