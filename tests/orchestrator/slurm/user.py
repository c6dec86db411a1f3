"""A user's project on the test cluster, where the orchestrator is run on the login host."""

import contextlib
import fnmatch
import json
import textwrap

from tests.orchestrator.harness import Project, command_line, until
from tests.orchestrator.slurm.cluster import ADDRESSES, patiently

# `work.sh NAME FOLDER` works until the test releases NAME. A checkpoint takes it a moment, as a real one does.
WORK = """
name=$1 out=$2
trap 'trap "" TERM; sleep 1; touch "$out/checkpoint"; ran $name saved; exit 143' TERM
if [ -e "$out/checkpoint" ]; then ran $name resumed; else ran $name began; fi
echo "$(hostname) $CUDA_VISIBLE_DEVICES" > "$PROJECT/$name.place"
echo "{\\"step\\": $(cat "$PROJECT/step" 2>/dev/null || date +%s)}" >> "$out/metrics.jsonl"
echo $name is at work
hold $name
ran $name finished
"""
# Two trials that share a first stage, and can run at once.
TWO_TRIALS = """
x: 0
sweep: {params: {x: [1, 2]}}
stages:
  first: {cmd: [bash, -c, ran first]}
  work: {cmd: [bash, work.sh, "w${x}", "${out:}"], needs: [first], resources: {gpus: 1}, grace: 20s}
"""
ONE_NODE = ("cluster=slurm", "cluster.slurm.gpus_per_node=2", "cluster.dashboard=false")
TWO_NODES = ("cluster=slurm", "cluster.slurm.nodes=2", "cluster.slurm.gpus_per_node=1", "cluster.dashboard=false")


class SlurmProject(Project):
    def __init__(self, folder, slurm):
        super().__init__(folder)
        self.slurm = slurm
        machines = ("SLURM_", "SBATCH_", "TMPDIR", "ORCHESTRATOR_GPU_LOCKS")
        self.env = {name: value for name, value in self.env.items() if not name.startswith(machines)}
        self.env["HOME"] = str(folder.parent / "home")
        (folder.parent / "home").mkdir()
        self.write("work.sh", WORK)

    def sweep(self, text, name="s"):
        self.write(f"sweeps/{name}.yaml", textwrap.dedent(text))

    def start(self, *words, env=None, wrapper=()):
        return super().start(*words, env=env, wrapper=[*self.slurm.on("login"), *wrapper])

    def job(self, name="s"):
        record = self.root / "sweeps" / name / "slurm.json"
        return until(lambda: record.exists() and json.loads(record.read_text())["job"])

    def wait_held(self, *names):
        def have_begun():
            assert not any(process.poll() for process in self._started[-1:]), "the launch has failed"
            return all((self.folder / f"{name}.held").exists() for name in names)

        patiently(have_begun)
        super().wait_held(*names)

    def place(self, name):
        """The host and the GPUs that `work.sh` had last."""
        host, *gpus = (self.folder / f"{name}.place").read_text().split()
        return host, "".join(gpus)

    def history(self, name):
        lines = (self.folder / "ran").read_text().splitlines()
        return [line.removeprefix(f"{name} ") for line in lines if line.startswith(f"{name} ")]

    def assert_nothing_left(self, files="*"):
        """torch keeps caches in /tmp, so where it has run, only the orchestrator's own `files` can be asked about."""
        self.slurm.wait_idle()
        patiently(lambda: not self.slurm.run("squeue", "--noheader"))
        for host in ADDRESSES:
            with contextlib.suppress(AssertionError):
                until(lambda host=host: not self.slurm.processes(host), seconds=45)
            left = list(map(command_line, self.slurm.processes(host)))
            assert not left, f"on {host}: {left}"
            left = self.slurm.temporary_files(host) - {"orchestrator-gpu-locks"}  # All sweeps on a machine share it.
            assert not fnmatch.filter(left, files), f"on {host}: {left}"
