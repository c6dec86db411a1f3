"""What `cluster=slurm` would submit, and what it refuses. Nothing here runs one of Slurm's commands."""

import os
import shlex

import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Invocation
from orchestrator.run.launch import Launch
from orchestrator.run.preview import preview

SWEEP = """
device: auto
sweep: {without_gpus: {size: small}}
size: large
stages:
  a: {cmd: [echo, "${device}", "${size}"], grace: 2m, resources: {cpus: 3, gpus: "${wanted}"}}
wanted: 0
"""


@pytest.fixture
def plan(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "RAY_", "CUDA_"))]:
        monkeypatch.delenv(name)

    def plan(*overrides, more=""):
        project.write("sweeps/s.yaml", SWEEP + more)
        with Launch(Invocation("s", list(overrides))) as launch:
            return preview(launch, launch.graph(launch.plan()))

    return plan


def options(preview):
    lines = (shlex.split(line[1:]) for line in preview.batch_script.splitlines() if line.startswith("#SBATCH"))
    return dict(option[2:].partition("=")[::2] for _, option in lines)


def slurm(*settings):
    return "cluster=slurm", *(f"cluster.slurm.{setting}" for setting in settings)


def test_each_setting_reaches_the_script_in_slurms_units_and_text_stays_text(plan, project):
    given = "partition=[a,b]", "account=lab", "time=1-12", "nodes=2", "gpus_per_node=a100:4", "cpus_per_node=32"
    further = "options.mail_type=[END,FAIL]", 'options.comment="it\'s $(mine)"', "options.hold=true"
    found = options(plan(*slurm(*given, "memory=64G", *further), "root=100%j"))
    assert found == {
        "job-name": "s",
        "partition": "a,b",
        "account": "lab",
        "time": "36:00:00",
        "nodes": "2",
        "ntasks-per-node": "1",
        "gpus-per-node": "a100:4",
        "cpus-per-task": "32",
        "mem": "65536M",
        "signal": "B:USR1@165",
        "requeue": "",
        "no-kill": "",
        "export": "ALL",
        "output": f"{project.folder}/100%%j/sweeps/s/slurm-%j.log",
        "open-mode": "append",
        "mail-type": "END,FAIL",
        "comment": "it's $(mine)",
        "hold": "",
    }
    assert not (project.folder / "100%j").exists()


@pytest.mark.parametrize(("given", "asked"), [("90", "1:30:00"), ("90m", "1:30:00"), ("2:30", "0:03:00")])
def test_a_bare_time_is_minutes(plan, given, asked):
    assert options(plan(*slurm(f"time={given}")))["time"] == asked


def test_the_plan_is_for_the_job_and_not_for_the_login_node(plan):
    with_gpus = plan(*slurm("options.gres=gpu:h100:4"), "wanted=1")
    assert (with_gpus.stages[0].command, with_gpus.refusals) == ("echo cuda large", ())
    assert options(with_gpus)["mincpus"] == "12"

    without = plan(*slurm("time=4", "options.no-requeue=true"))
    assert without.stages[0].command == "echo cpu small"
    assert options(without).keys() & {"requeue", "no-requeue"} == {"no-requeue"}
    assert options(without)["signal"] == "B:USR1@60"
    assert any("may take 2m00s to save" in notice for notice in without.notices)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((*slurm("gpus_per_node=1"), "wanted=2"), "the most on any node is 1 GPU"),
        (slurm("cpus_per_node=2"), "the most on any node is 2 CPUs"),
        ((*slurm("nodes=2"), "stages.a.resources.nodes=3"), "Set cluster.slurm.nodes=3"),
        (slurm("time=5", "lead=5m"), "leaves nothing"),
    ],
)
def test_what_could_never_run_in_the_job_is_refused_before_it_queues(plan, overrides, words):
    (refusal,) = plan(*overrides).refusals
    assert words in refusal


@pytest.mark.parametrize(
    ("overrides", "more", "words"),
    [
        (("cluster.slurm.nodes=2",), "", "no effect without cluster=slurm"),
        (slurm(), "cluster: {address: local}", "cluster.address is local"),
        (slurm("partiton=a"), "", "Did you mean cluster.slurm.partition?"),
        (slurm("time=soon"), "", "cluster.slurm.time: expected a time"),
        (slurm(), "cluster: {slurm: {time: 4:00:00}}", "4:00:00 is read as 14400"),
        (slurm("memory=64"), "", "cluster.slurm.memory: expected a size"),
        (slurm("options.part=a"), "", "write cluster.slurm.partition"),
        (slurm("options.array=1-4"), "", "one job runs all the trials"),
        (slurm(), 'cluster: {slurm: {options: {comment: "a\\nreboot"}}}', "one line"),
        (slurm("gpus_per_node=1", "options.gres=gpu:1"), "", "both ask for GPUs"),
        (slurm("memory=1G", "options.mem_per_cpu=4G"), "", "only one of memory and options.mem-per-cpu"),
        (slurm("cpus_per_node=8", "options.cpus-per-gpu=4"), "", "only one of cpus_per_node and options.cpus-per-gpu"),
        ((), "hydra: {launcher: {constraint: a|b}}", "'cluster.slurm.options.constraint=a|b'"),
        ((), "hydra: {launcher: {partition: 'a,b'}}", "'cluster.slurm.partition=\"a,b\"'"),
        ((*slurm(), "cluster.gpus=2"), "", "Set cluster.slurm.gpus_per_node=2"),
        (("hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=60"), "", "cluster.slurm.time=60m"),
        (slurm(), "hydra: {launcher: {additional_parameters: {mail_user: me}}}", "options.mail-user=me"),
        ((), "defaults: [{override hydra/launcher: submitit_slurm}]", "write cluster=slurm"),
    ],
)
def test_a_bad_request_names_its_cause(plan, overrides, more, words):
    with pytest.raises(UsageError) as refusal:
        plan(*overrides, more=more)
    assert words in str(refusal.value)


def test_a_file_may_keep_its_slurm_settings_while_it_runs_elsewhere(plan):
    local = plan("cluster.gpus=0", more="cluster: {slurm: {partition: gpu}}")
    assert local.batch_script is None
    assert "cluster.slurm applies only with cluster=slurm." in local.notices


def test_an_embedded_ray_in_a_job_takes_only_what_slurm_gave(plan, project, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "5", "SLURM_MEM_PER_CPU": "100"}.items():
        monkeypatch.setenv(name, value)
    project.write("sweeps/s.yaml", SWEEP)
    with Launch(Invocation("s", ["cluster.gpus=0"])) as launch:
        (machine,) = launch.cluster.known_machines()
    assert machine.amounts == {"CPU": 5, "GPU": 0, "memory": 500 << 20}
