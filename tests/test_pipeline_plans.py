"""The built-in pipeline, planned in every shape."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import yaml

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Invocation
from orchestrator.run.launch import Launch
from tests.orchestrator.harness import REPOSITORY

TRAINING = {"bootstrap", "fetch", "corpus", "sft", "rl"}
FOLLOWING_EVALUATE = {"evaluate_sft", "ablations", "compare", "robustness"}
LATER = {
    "merge",
    "check_sft",
    "check_rl",
    "baselines",
    "evaluate",
    "benchmark",
    "report",
    "publish",
} | FOLLOWING_EVALUATE


@pytest.fixture
def plan(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def graph_of(*overrides, name="quickstart"):
        with Launch(Invocation(name, list(overrides))) as launch:
            return launch.graph(launch.plan())

    return graph_of


def names(graph):
    return {node.spec.name for node in graph.all_nodes()}


def test_any_stage_after_rl_can_be_switched_off(plan, project):
    alone = sorted(LATER - {"evaluate", "report", "publish"})
    sweep = {
        "defaults": [{"/pipeline": "posttrain"}, {"/model": "smollm2_135m"}, {"/task": "support"}, "_self_"],
        "without": None,
        "sweep": {
            "params": {"without": alone, "training_mode": ["full", "sft-baseline"]},
            "cases": [{"when": {"without": name}, "set": {f"stages.{name}.enabled": False}} for name in alone],
        },
    }
    project.write("sweeps/switches.yaml", json.dumps(sweep))
    trials = plan(name="switches").plan.trials
    assert len(trials) == 2 * len(alone)
    for trial in trials:
        dropped = {"rl", "check_rl"} if trial.params["training_mode"] == "sft-baseline" else set()
        assert set(trial.stages) == (TRAINING | LATER) - dropped - {trial.params["without"]}

    unranked = plan("stages.evaluate.enabled=false", "stages.report.enabled=false")
    assert names(unranked) == (TRAINING | LATER) - FOLLOWING_EVALUATE - {"evaluate", "report"}
    assert unranked.plan.settings.metric is None
    assert names(plan(*(f"stages.{name}.enabled=false" for name in LATER))) == TRAINING


def test_trials_share_the_base_and_sft_evaluations_and_only_stages_that_generate_hold_a_gpu(plan):
    nodes = plan("training_mode=full,sft-baseline", "cluster.gpus=1").all_nodes()
    for shared in ("baselines", "evaluate_sft", "check_sft"):
        assert [len(node.trials) for node in nodes if node.spec.name == shared] == [4]
    idle = {node.spec.name for node in nodes if not node.spec.resources.gpus}
    assert idle == {"bootstrap", "fetch", "corpus", "merge", "evaluate", "ablations", "compare", "report", "publish"}
    evaluations = [node.spec for node in nodes if node.spec.name == "evaluate"]
    assert sorted((spec.resources.gpus, "--reuse" in spec.argv()) for spec in evaluations) == [
        (0, True),
        (1, False),
        (1, False),
    ]


def test_the_advice_on_running_out_of_memory_works_for_every_stage_that_takes_batches(plan):
    stages = ("sft", "rl", "check_sft", "check_rl", "baselines", "evaluate_sft", "evaluate", "benchmark", "robustness")
    sizes = {name: 100 + number for number, name in enumerate(stages)}
    nodes = plan(*(f"{name}.micro_batch_tokens={size}" for name, size in sizes.items())).all_nodes()
    given = {node.spec.name: node.spec.args.get("micro_batch_tokens") for node in nodes}
    assert {name: size for name, size in given.items() if size} == sizes


def test_planning_the_stages_imports_no_heavy_library(plan):
    argvs = json.dumps([node.spec.argv() for node in plan().all_nodes()])
    command = [sys.executable, "-X", "importtime", "-m", "workers.validate"]
    done = subprocess.run(command, input=argvs, cwd=REPOSITORY, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"pydantic", "torch", "transformers", "huggingface_hub"} == {"pydantic"}


def test_chat_data_drops_rl_and_is_ranked_by_loss(plan, project):
    project.write("chats.jsonl", '{"messages": []}\n')
    graph = plan("task=custom", "task.train=chats.jsonl")
    assert names(graph) == (TRAINING | LATER) - {"rl", "check_rl"}
    assert (graph.plan.settings.metric, graph.plan.settings.goal) == ("evaluate.validation_loss", "min")


def test_preference_trials_share_sft_and_the_reference_and_are_ranked_by_preference(plan, project):
    other = {"dpo.seed": 1, "dpo.batch_size": 4, "dpo.max_steps": 3, "dpo.learning_rate": 1e-3}
    sweep = {"params": {"dpo.learning_rate": [1e-5]}, "cases": [{"when": {"dpo.beta": 0.5}, "set": other}]}
    project.write("sweeps/varied.yaml", json.dumps({"defaults": ["preferences", "_self_"], "sweep": sweep}))
    graph = plan(name="varied")
    assert names(graph) == (TRAINING | LATER | {"dpo_reference", "dpo", "check_dpo"}) - {"rl", "check_rl"}
    counts = Counter(node.spec.name for node in graph.all_nodes())
    assert [counts[name] for name in ("sft", "evaluate_sft", "dpo_reference", "dpo")] == [1, 1, 1, 2]
    assert graph.plan.settings.metric == "evaluate.validation_preference_accuracy"
    stages = graph.plan.trials[0].stages
    assert all("dpo" in stages[name].needs for name in ("evaluate", "merge", "compare", "benchmark", "publish"))
    assert not stages["dpo"].cannot_grow.get("epochs")


def test_dpo_has_a_lower_rate_for_full_weights_and_settings_of_another_mode_are_named(plan):
    planned = plan(
        "task=support_pairs", "training_mode=preference", "model.tuning=lora,full", "rl.learning_rate=1e-3"
    ).plan
    assert {float(trial.stages["dpo"].args["learning_rate"]) for trial in planned.trials} == {1e-5, 1e-6}
    (notice,) = (text for text in planned.notices if "no effect" in text)
    assert notice.startswith("Only training_mode=full runs the stage rl, so these have no effect: rl.")
    (notice,) = (text for text in plan("dpo.beta=0.2", "rl.learning_rate=1e-3").plan.notices if "no effect" in text)
    assert notice == "Only training_mode=preference runs the stage dpo, so these have no effect: dpo.beta."


def test_the_routers_rewards_share_one_sft_and_how_workers_are_called_is_in_no_key(plan):
    graph = plan("router.rewards.diversity=0,1.5", "router.api.concurrency=2,4", name="router")
    counts = Counter(node.spec.name for node in graph.all_nodes())
    assert [counts[name] for name in ("check_workers", "demonstrate", "sft", "rl", "evaluate")] == [1, 1, 1, 2, 2]


def test_every_stage_of_the_router_waits_for_the_check_of_the_keys(plan):
    assert [node.spec.name for node in plan(name="router").nodes.values() if not node.needs] == ["check_workers"]


def test_trials_share_their_own_demonstrations_and_those_with_given_ones_share_the_rest(plan):
    graph = plan("sft.demonstrations=given,own", "sft.learning_rate=1e-4,2e-4", "cluster.gpus=1")
    counts = Counter(node.spec.name for node in graph.all_nodes())
    assert [counts[name] for name in ("corpus", "baselines", "own_demonstrations", "sft")] == [1, 1, 1, 4]
    assert "own_demonstrations" not in names(plan("sft.demonstrations=own", "sft.epochs=0"))
    with pytest.raises(UsageError, match="given or own"):
        plan("sft.demonstrations=mine")


def test_text_is_removed_only_from_real_demonstrations_and_a_task_file_may_lack_the_setting(plan, project):
    def removes(*overrides):
        return "--demonstration-remove" in plan(*overrides).plan.trials[0].stages["bootstrap"].argv()

    assert removes("task=gsm8k")
    assert not removes("task=gsm8k", "budget=rehearsal")
    lines = (REPOSITORY / "conf/task/shared/defaults.yaml").read_text().splitlines(keepends=True)
    project.write("conf/task/shared/defaults.yaml", "".join(line for line in lines if "_remove" not in line))
    assert not removes()


def test_every_shipped_sweep_that_publishes_requires_both_gates():
    texts = [path.read_text() for path in (REPOSITORY / "sweeps").glob("*.yaml")]
    required = [yaml.safe_load(text)["publish"]["require"] for text in texts if "/pipeline: posttrain" in text]
    assert len(required) >= 6
    assert all(gates == ["improved", "anti_hacking_passed"] for gates in required)


def test_gpu_dtype_reaches_every_stage_that_holds_a_gpu_and_is_in_its_key(plan):
    usual, wide = (plan("cluster.gpus=1", "sft.demonstrations=own", *more) for more in ([], ["gpu_dtype=float32"]))
    pairs = [(one.spec, other.spec) for one, other in zip(usual.all_nodes(), wide.all_nodes(), strict=True)]
    assert all(("--gpu-dtype" in spec.argv()) == bool(spec.resources.gpus) for _, spec in pairs)
    assert all((one.identity() != other.identity()) == bool(one.resources.gpus) for one, other in pairs)


def test_own_demonstrations_without_their_stage_are_refused(plan):
    with pytest.raises(UsageError, match="own_demonstrations"):
        plan("sft.demonstrations=own", "stages.own_demonstrations.enabled=false")


def test_stages_that_import_torch_preload_one_list_and_light_ones_none(plan):
    stages = plan("budget=rehearsal", "sft.demonstrations=own").plan.trials[0].stages
    light = {"bootstrap", "corpus", "ablations", "compare", "publish"}
    assert {name for name, stage in stages.items() if not stage.preload} == light
    assert {stage.preload for stage in stages.values()} == {(), stages["sft"].preload}


@pytest.fixture
def with_vllm(project, monkeypatch):
    site = project.write("site/vllm.py", "").parent
    monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}{os.pathsep}{site}")


@pytest.mark.slow
def test_each_size_of_qwen_has_one_engine_beside_which_three_trainers_fit_a_large_card(plan, with_vllm):
    axes = ("rl.learning_rate=1e-5,2e-5,3e-5", "sft.lora_rank=8,32")
    trials = plan(*axes, "cluster.gpus=1", "cluster.gpu_memory=80GB", name="qwen_sizes").plan.trials
    engines = set()
    for trial in trials:
        users = {name: stage.services for name, stage in trial.stages.items() if stage.services}
        assert set(users) == {"own_demonstrations", "baselines", "evaluate_sft", "rl", "evaluate", "robustness"}
        engines |= {(trial.params["model"], *engine.argv()) for (engine,) in users.values()}
        assert 0 < trial.stages["rl"].resources.gpu_memory <= (80e9 - users["rl"][0].resources.gpu_memory) / 3
        assert (trial.stages["benchmark"].resources.gpus, trial.stages["benchmark"].resources.gpu_memory) == (1, 0)
    assert len(engines) == 3


@pytest.mark.slow
def test_sharing_can_be_switched_off_or_be_missing_from_the_pipeline_and_is_in_no_key(plan, project, with_vllm):
    def stages(*overrides):
        return plan("cluster.gpus=1", "cluster.gpu_memory=80GB", *overrides).plan.trials[0].stages

    usual, whole_cards, no_engine = stages(), stages("share_gpus=false"), stages("services.vllm.enabled=false")
    for name in ("conf/pipeline/posttrain.yaml", "conf/pipeline/shared/defaults.yaml"):
        lines = (REPOSITORY / name).read_text().splitlines(keepends=True)
        project.write(name, "".join(line for line in lines if not re.search("vllm|share_gpus", line)))
    assert "--vllm-service" in usual["rl"].argv()
    for other, shares_cards in ((whole_cards, False), (no_engine, True), (stages(), False)):
        assert "--vllm-service" not in other["rl"].argv()
        assert bool(other["sft"].resources.gpu_memory) == shares_cards
        assert [(s.identity(), s.needs) for s in other.values()] == [(s.identity(), s.needs) for s in usual.values()]


@pytest.mark.slow
def test_on_a_cpu_only_the_stages_that_ask_for_vllm_get_the_engine(plan, with_vllm):
    stages = plan("cluster.gpus=0", "rl.sampler=vllm", "rl.max_length=4096").plan.trials[0].stages
    assert [name for name, stage in stages.items() if stage.services] == ["rl"]
    (engine,) = stages["rl"].services
    assert (engine.args["max_length"], engine.resources.gpus, engine.resources.memory > 0) == (4096, 0, True)


@pytest.mark.parametrize("stage", ["dpo", "mine"])
def test_a_sweeps_own_dpo_is_not_mixed_with_the_built_in_one(plan, project, stage):
    own = {"cmd": ["echo"], "settings": "${dpo}", "args": {"start": "${out:sft}"}}
    defaults = [{"/pipeline": "posttrain"}, {"/model": "smollm2_135m"}, {"/task": "support"}, "_self_"]
    sweep = {"defaults": defaults, "dpo": {"beta": 0.3}, "stages": {stage: own}}
    project.write("sweeps/own.yaml", json.dumps(sweep))
    graph = plan("training_mode=sft-baseline", name="own")
    stages = graph.plan.trials[0].stages
    assert (stages[stage].cmd, set(stages[stage].args)) == (("echo",), {"beta", "start"})
    assert names(graph) == {stage} | TRAINING - {"rl"} | LATER - {"check_rl"}
    assert "sft" in stages["merge"].needs
    assert stage not in stages["merge"].needs
    assert not [notice for notice in graph.plan.notices if "dpo" in notice]
