"""From the login host, before any job has started."""

from tests.orchestrator.harness import until
from tests.orchestrator.slurm.user import ONE_NODE, TWO_TRIALS


def test_a_queued_sweep_says_why_has_no_twin_and_is_cancelled(project, slurm):
    project.sweep(TWO_TRIALS)
    planned = project.run("plan", "+sweep=s", *ONE_NODE, "cluster.slurm.time=90")
    assert all(words in planned for words in ("sbatch", "--gpus-per-node=2"))
    assert "artition" in project.run("+sweep=s", *ONE_NODE, "cluster.slurm.partition=mian", code=2)
    assert slurm.jobs() == []
    assert project.manifest()["status"] in (None, "failed")

    blocker = slurm.occupy("--nodes=2", "--exclusive")
    said = project.run("+sweep=s", *ONE_NODE, "cluster.slurm.options.comment=mine", "--detach")
    job = project.job()
    assert f"Slurm job {job}" in said
    assert slurm.job(job)["Comment"] == "mine"
    until(lambda: slurm.job(job)["Reason"] == "Resources")
    assert project.status()["status"] == "queued"
    for verb in ("status", "logs"):
        assert f"Slurm job {job} is queued: Resources" in project.run(verb, "s")

    assert f"job {job}" in project.run("+sweep=s", *ONE_NODE, code=2)
    assert slurm.jobs() == [blocker, job]

    project.run("cancel", "s")
    assert (slurm.job(job)["JobState"], slurm.job(blocker)["JobState"]) == ("CANCELLED", "RUNNING")
    assert (project.status()["status"], project.ran()) == ("cancelled", [])
