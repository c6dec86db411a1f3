"""A real Slurm, whose login host and two nodes live in Linux namespaces and reach only each other. It needs root.

To try it by hand, `python -m tests.orchestrator.slurm.cluster FOLDER...` keeps one up until Ctrl-C, and prints how to
run a command on its hosts. Each host has a /tmp of its own, so name the folders there that they should all see.
"""

import contextlib
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.orchestrator.harness import REPOSITORY, until

ADDRESSES = {"login": "10.77.0.10", "node1": "10.77.0.11", "node2": "10.77.0.12"}
NODES = ("node1", "node2")
GPUS = 4
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "strace")
DAEMONS = ("slurmctld", "slurmscriptd", "slurmd", "munged", "strace", "cat")
PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"

# `urgent` preempts both `main` (at once) and `gentle` (after a grace time).
CONFIG = """\
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MessageTimeout=30
SlurmdTimeout=60
KillWait=30
MinJobAge=3600
NodeName=node[1-2] CPUs=16 RealMemory=64000 Gres=gpu:{gpus}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

# A host's first process. The kernel ends all the others with it, and it ends when its owner's pipe closes.
BOOT = """
hostname {host}
ip link set lo up
mount --bind {folder}/hosts /etc/hosts
mount --bind {folder}/resolv.conf /etc/resolv.conf
mount -t tmpfs shm /dev/shm
for shared in "$@"; do
  mkdir -p "{folder}/{host}$shared"
  mount --bind "$shared" "{folder}/{host}$shared"
done
mount --rbind {folder}/{host}/tmp /tmp
echo ready
read -r
exec >>{folder}/{host}/log 2>&1
ip address add {address}/24 dev eth0
ip link set eth0 up
{daemons} &
cat
"""
CONTROLLER = """
munged --force --key-file={folder}/munge.key --socket={folder}/munge.socket --pid-file={folder}/munged.pid \\
  --log-file={folder}/munged.log --seed-file={folder}/munged.seed
slurmctld -D"""

ON = """\
#!/bin/sh
pid=$(cat "{folder}/$1/pid") || exit
shift
exec nsenter --target "$pid" --net --uts --ipc --mount --pid env --chdir="$PWD" SLURM_CONF={folder}/slurm.conf "$@"
"""


def missing():
    """What this machine lacks to run one."""
    return [name for name in PROGRAMS if not shutil.which(name, path=PATH)] + ["root"] * (os.geteuid() != 0)


def patiently(condition):
    """Jobs take long to start, and each question to Slurm takes a process."""
    return until(lambda: condition() or time.sleep(0.2), seconds=180)


class SlurmCluster:
    def __init__(self, *shared, traced=False):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # Short, since it holds sockets.
        wanted = (self.folder, REPOSITORY, sys.prefix, sys.base_prefix, *shared)
        self._shared = sorted({path for each in wanted if (path := Path(each).resolve()).is_relative_to("/tmp")})
        self._traced = traced
        self._hosts = {}

    def __enter__(self):
        self._write_files()
        self._switch = _unshare(["--net"], "ip link add switch up type bridge; echo ready; cat")
        with contextlib.ExitStack() as unless_it_starts:
            unless_it_starts.push(self)
            self.boot("login")
            until(lambda: (self.folder / "slurmctld.pid").exists())
            for node in NODES:
                self.boot(node)
            self.wait_idle()
            unless_it_starts.pop_all()
        return self

    def __exit__(self, *_):
        self.power_off_all()
        self._switch.communicate()
        shutil.rmtree(self.folder)

    def on(self, host):
        """The words to put before a command."""
        return [str(self.folder / "on"), host]

    def strace(self, name):
        """The words that record where a command connects and sends to. A node's slurmd, and so its jobs, has them."""
        calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
        return ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", f"{self.folder}/{name}.trace"] * self._traced

    def traces(self):
        return {path.stem: path.read_text(errors="replace") for path in self.folder.glob("*.trace")}

    def run(self, *words, host="login"):
        done = subprocess.run([*self.on(host), *words], cwd="/", env={"PATH": PATH}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + self.logs()
        return done.stdout.strip()

    def boot(self, host):
        slurmd = shlex.join([*self.strace(host), "slurmd", "-D"])
        shutil.rmtree(self.folder / host / "tmp", ignore_errors=True)
        (self.folder / host / "tmp").mkdir(parents=True)
        (self.folder / host / "tmp").chmod(0o1777)
        daemons = CONTROLLER.format(folder=self.folder) if host == "login" else slurmd
        script = BOOT.format(folder=self.folder, host=host, address=ADDRESSES[host], daemons=daemons)
        kinds = ["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        process = self._hosts[host] = _unshare(kinds, script, *self._shared, SLURM_CONF=f"{self.folder}/slurm.conf")
        (first,) = psutil.Process(process.pid).children()
        (self.folder / host / "pid").write_text(str(first.pid))
        hardware_address = f"02:00:00:00:00:{ADDRESSES[host][-2:]}"  # The others remember it across a reboot.
        cable = f"""
            ip link delete {host} 2>/dev/null || true
            ip link add {host} type veth peer name eth0 address {hardware_address} netns {first.pid}
            ip link set {host} master switch up
        """
        in_switch = ["nsenter", "--target", str(self._switch.pid), "--net"]
        subprocess.run([*in_switch, "bash", "-ec", cable], env={"PATH": PATH}, check=True)
        print(file=process.stdin, flush=True)

    def power_off(self, host):
        """Slurm notices after SlurmdTimeout, or when the node boots again."""
        (self.folder / host / "pid").unlink(missing_ok=True)
        self._hosts.pop(host).communicate()

    def power_off_all(self):
        for host in list(self._hosts):
            self.power_off(host)

    def set_partition(self, state):
        """While it is down, jobs are accepted and none starts."""
        self.run("scontrol", "update", "partition=main", f"state={state}")

    def occupy(self, *options):
        """Starts someone else's job, which runs until it is cancelled."""
        job = self.run("sbatch", "--parsable", "--output=/dev/null", *options, "--wrap=exec sleep infinity")
        self.wait_for(job, "RUNNING")
        return job

    def wait_idle(self):
        patiently(lambda: self.run("sinfo", "--noheader", "--partition=main", "--format=%T %D") == f"idle {len(NODES)}")

    def job(self, job_id):
        """What `scontrol show job` says, such as JobState, Reason, Restarts and BatchHost."""
        words = self.run("scontrol", "--oneliner", "--details", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in reversed(words) if "=" in word)

    def jobs(self):
        """The ids of all that were ever submitted."""
        return self.run("squeue", "--noheader", "--states=all", "--sort=i", "--format=%i").split()

    def wait_for(self, job_id, state):
        return patiently(lambda: (job := self.job(job_id))["JobState"] == state and job)

    def processes(self, host):
        """All that runs on a host, apart from the host itself and its daemons."""
        first = int((self.folder / host / "pid").read_text())
        namespace = Path(f"/proc/{first}/ns/pid").readlink()
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                here = Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace
                own = process.pid == first or process.name() in DAEMONS
                if here and not own and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def temporary_files(self, host):
        """The names in a host's own /tmp."""
        return {path.name for path in (self.folder / host / "tmp").iterdir()} - {path.parts[2] for path in self._shared}

    def logs(self):
        logs = sorted(self.folder.glob("*/log"))
        return "".join(f"\n--- {log.parent.name}\n{log.read_text(errors='replace')[-4000:]}" for log in logs)

    def _write_files(self):
        folder = self.folder
        folder.chmod(0o755)
        for index in range(GPUS):  # Slurm wants a device for each GPU. These are /dev/null.
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, gpus=GPUS))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        names = {"localhost": "127.0.0.1", **ADDRESSES}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "on").touch(0o755)
        (folder / "on").write_text(ON.format(folder=folder))


def _unshare(kinds, script, *arguments, **env):
    process = subprocess.Popen(
        ["unshare", *kinds, "bash", "-ec", script, "host", *arguments],
        cwd="/",
        env={"PATH": PATH, **env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdout.readline() == "ready\n", f"unshare {shlex.join(kinds)} failed"
    return process


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), SlurmCluster(Path.cwd(), *sys.argv[1:]) as cluster:
        print(f"Slurm is up (process {os.getpid()}). Try: {shlex.join(cluster.on('login'))} sinfo", flush=True)
        signal.pause()
