"""A forked command beside the same command started in the usual way."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from orchestrator.run.guard.preloading import PythonCall
from tests.orchestrator.harness import is_alive, until

# It notes each real import, and reads a variable as it is imported.
LIBRARY = """
import os
with open(os.environ["PROJECT"] + "/../imports", "a") as file:
    file.write(__name__ + "\\n")
HOME = os.environ.get("LIBRARY_HOME")
CACHE = os.environ.setdefault("ITS_CACHE", "default")
OPTIONS = [name for name in os.environ if name.startswith("LIBRARY_QUIET")]
print("the library greets")
"""
PORTRAIT = """
import atexit, json, os, random, signal, sys, threading, time
import numpy, psutil, torch
import helper, library

def write():
    with open(sys.argv[1] + "/result.json", "w") as file:
        json.dump(portrait, file)

own = ("ORCHESTRATOR_", "MASTER_PORT", "PET_MASTER_PORT", "WANDB_NAME", "WANDB_JOB_TYPE", "MLFLOW_TAGS")
portrait = {
    "draws": [random.random(), numpy.random.random(), torch.rand(1).item()],
    "port": os.environ["MASTER_PORT"],
    "same": {
        "environment": {name: value for name, value in os.environ.items() if not name.startswith(own)},
        "ours": sorted(name for name in os.environ if name.startswith(own)),
        "marker": psutil.Process().environ()["ORCHESTRATOR_ATTEMPT"] == os.environ["ORCHESTRATOR_ATTEMPT"],
        "ps": psutil.Process().cmdline()[:2],
        "threads": torch.get_num_threads(),
        "product": (torch.ones(512, 512) @ torch.ones(512, 512)).sum().item(),
        "python": [os.getcwd(), sys.path, sys.argv[0], __name__, __file__, sorted(globals()), sys.stdin.read()],
        "signals": [str(signal.getsignal(number)) for number in (1, 2, 13, 15, 17)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "leads_its_session": os.getsid(0) == os.getpid(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "data": open(f"data{sys.argv[2]}.txt").read(),
    },
}
threading.Thread(target=lambda: (time.sleep(0.2), portrait.update(thread_ended=True))).start()
atexit.register(write)
"""


@pytest.fixture
def project(project):
    project.write("../site-packages/library.py", LIBRARY)
    project.env["PYTHONPATH"] += f":{project.folder.parent / 'site-packages'}"
    project.imports = lambda: (project.folder.parent / "imports").read_text().split()
    return project


def chain(project, commands, preload="[library]", more=""):
    """One after another on one CPU, so that they meet one guard."""
    stages = [f"  {name}: {{cmd: {json.dumps(cmd)}, preload: {preload}{more}}}" for name, cmd in commands.items()]
    project.sweep("\n".join(["", "cluster: {cpus: 1, dashboard: false}", "stages:", *stages]))


def log_of(project, stage):
    return Path(project.stage(stage)["log"]).read_text()


@pytest.mark.slow
def test_a_fork_has_all_that_a_fresh_process_has_and_is_recorded_as_reading_the_same(project):
    for name, text in {"portrait.py": PORTRAIT, "helper.py": "", "data1.txt": "1", "data2.txt": "2"}.items():
        project.write(name, text)
    project.sweep(
        """
        x: 1
        preload: [library, numpy.random, torch, transformers, transformers.utils]
        cluster: {cpus: 2, gpus: 2, dashboard: false}
        sweep: {params: {x: [1, 2]}}
        stages:
          a:
            cmd: [python, portrait.py, "${out:}", "${x}"]
            preload: ${preload}
            resources: {cpus: 2, gpus: 1}
        """
    )

    def portraits(*words):
        project.run(*words)
        stages = [project.stage("a", f"x-{x}") for x in (1, 2)]
        names = (stage["path"].rpartition("/")[2] for stage in stages)
        reads = [json.loads((project.root / f"receipts/{name}.json").read_text())["reads"]["files"] for name in names]
        return (
            [json.loads(Path(stage["path"], "result.json").read_text()) for stage in stages],
            reads,
            log_of(project, "a"),
        )

    forked, forked_reads, forked_log = portraits("+sweep=s")
    assert project.imports() == ["library"]
    fresh, fresh_reads, fresh_log = portraits("rerun", "s", "--force", "a", "preload=[]")
    assert len(project.imports()) == 3
    assert [each["same"] for each in forked] == [each["same"] for each in fresh]
    assert (forked[0]["same"]["threads"], forked[0]["thread_ended"]) == (2, True)
    assert all(a != b for a, b in zip(forked[0]["draws"], forked[1]["draws"], strict=True))
    assert forked_reads == fresh_reads
    assert [sorted(reads) for reads in forked_reads] == [["data1.txt", "helper.py"], ["data2.txt", "helper.py"]]
    assert forked_log == fresh_log == "the library greets\n"
    assert not project.processes()


@pytest.mark.slow
def test_a_fork_ends_as_the_interpreter_does(project):
    project.write("package/__init__.py", "")
    project.write("package/__main__.py", "import sys; from . import __name__ as name; sys.exit(name)")
    project.write("raises.py", "import library\ndef f(): raise KeyError(1)\nf()")
    project.write("broken.py", "import library\n(")
    project.write(
        "pool.py",
        """
        import library, multiprocessing
        class Answer: pass
        def make(_): return Answer()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert isinstance(pool.map(make, [1])[0], Answer)
        """,
    )
    commands = {
        "code": ["python", "-c", "import library, sys; print(sys.argv); sys.exit(7)", "-x"],
        "killed": ["python", "-c", "import library, os; os.kill(os.getpid(), 15)"],
        "interrupted": ["python", "-c", "import library; raise KeyboardInterrupt"],
        "module": ["python", "-m", "package"],
        "absent": ["python", "-m", "absent"],
        "raises": ["python", "raises.py"],
        "broken": ["python", "broken.py"],
        "pool": ["python", "pool.py"],
        "optimised": ["python", "-O", "-c", "import library; assert False"],
    }
    ends = []
    for preload in ("[library, multiprocessing]", "[]"):
        chain(project, commands, preload, f", version: '{len(ends)}'")
        project.run("+sweep=s", code=1)
        codes = {row["stage"]: row["returncode"] for row in project.rows()}
        ends.append((codes, [log_of(project, name) for name in ("code", "raises")]))
    assert ends[0] == ends[1]
    assert list(map(ends[0][0].get, commands)) == [7, -15, -2, 1, 1, 1, 1, 0, 0]


@pytest.mark.slow
def test_nothing_that_a_command_gets_is_stale_or_another_commands(project):
    project.write("own.py", "VALUE = 1")
    project.write("vendored/library.py", "HOME = 'vendored'")
    project.write("vendored/beside.py", "import library; print(library.HOME)")
    project.write("setting.py", "import os\ndef default(name, value): os.environ.setdefault(name, value)")
    project.write(
        "pool.py",
        """
        import multiprocessing, os, sys, setting
        def home(_):
            setting.default("LIBRARY_HOME", "pool")
            import library
            return library.HOME
        os.mkdir(sys.argv[1] + "/made_once")
        print(multiprocessing.Pool(1).map(home, [1])[0])
        """,
    )
    show, default = "import library; print(library.HOME)", "import setting; setting.default"
    scripts = {  # With the last word of each one's output.
        "first": ("import library, own; print(own.VALUE); open('own.py', 'w').write('VALUE = 22')", "1"),
        "edited": ("import own; print(own.VALUE)", "22"),
        "plainly": (f"import os; os.environ['LIBRARY_HOME'] = 'plain'; {show}", "plain"),
        "before": (f"{default}('LIBRARY_HOME', 'before'); {show}", "before"),
        "after": (f"import library; {default}('LIBRARY_HOME', 'after'); {show}", "None"),
        "default": (f"{default}('ITS_CACHE', 'mine'); import library; print(library.CACHE)", "mine"),
        "its_default": ("import library, os; print(os.environ['ITS_CACHE'])", "default"),
        "prefixed": (f"{default}('LIBRARY_QUIET', '1'); import library; print(len(library.OPTIONS))", "1"),
        "path": (f"import sys; sys.path.insert(0, 'vendored'); {show}", "vendored"),
        "variable": (show, "v"),
        "upgrade": ("import library; open(library.__file__, 'a').write('HOME = 7')", "greets"),
    }
    commands = {name: ["python", "-c", text] for name, (text, _) in scripts.items() if name != "upgrade"}
    commands |= {"beside": ["python", "vendored/beside.py"], "pool": ["python", "pool.py", "${out:}"]}
    commands |= {"upgrade": ["python", "-c", scripts["upgrade"][0]], "upgraded": ["python", "-c", show]}
    chain(project, commands, "[library, own, libary]")
    project.env["PYTHONPATH"] += f":{project.folder}"
    said = project.run("+sweep=s", "stages.variable.env.LIBRARY_HOME=v")
    expected = {name: word for name, (_, word) in scripts.items()} | {"beside": "vendored", "pool": "pool"}
    assert {name: log_of(project, name).split()[-1] for name in commands} == expected | {"upgraded": "7"}
    restarted = [name for name in commands if f"\n{name} started again" in said]
    assert restarted == ["before", "default", "prefixed", "path", "pool"]
    told = ("own is not preloaded", "libary is not", "hides the library library", "plainly starts without")
    assert [text for text in told if text not in said] == []


@pytest.mark.slow
def test_what_cannot_be_forked_starts_in_the_usual_way_and_the_launch_says_why(project):
    site = project.folder.parent / "site-packages"
    libraries = {
        "threaded": "import threading, time; threading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
        "faulty": "raise RuntimeError",
        "looks": "import os; SEEN = os.environ['CUDA_VISIBLE_DEVICES']",
    }
    if shutil.which("gcc"):
        (site / "cuda.c").write_text("int cuDeviceGetCount(int *count) { return 0; }")
        subprocess.run(
            ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", site / "cuda.lib", site / "cuda.c"], check=True
        )
        libraries["eager"] = f"import ctypes; ctypes.CDLL('{site}/cuda.lib')"
    for name, text in libraries.items():
        (site / f"{name}.py").write_text(text)
    stages = {name: {"cmd": ["python", "-c", "pass"], "preload": [name]} for name in libraries}
    stages["shell"] = {"cmd": ["true"], "preload": ["library"]}
    for name, gpus in (("one", 1), ("two", 2)):
        check = f"import looks; assert len(looks.SEEN.split(',')) == {gpus}"
        stages[name] = {"cmd": ["python", "-c", check], "preload": ["looks"], "resources": {"gpus": gpus}}
    project.write(
        "sweeps/s.yaml", json.dumps({"stages": stages, "cluster": {"cpus": 1, "gpus": 2, "dashboard": False}})
    )
    said = project.run("+sweep=s")
    assert all(text in said for text in ("starts a thread", "fails with RuntimeError", "shell starts without preload"))
    assert ("initialises CUDA" in said) == ("eager" in libraries)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["driver", "guard", "server", None])
def test_no_process_is_left_whatever_is_killed(project, victim):
    project.write(
        "slow.py",
        """
        import library, os, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (open("graced", "w").close(), sys.exit(1)))
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("a.held", "w").close()
        while not os.path.exists("a.go"):
            time.sleep(0.05)
        """,
    )
    chain(project, {"a": ["python", "slow.py"]})
    launch = project.start("+sweep=s")
    project.wait_held("a")
    (command,), (server,) = launch.relatives("slow.py"), launch.relatives("fork_server.py")
    (child,) = command.children()
    if victim is None:
        launch.process.send_signal(signal.SIGINT)
    else:
        {"driver": launch.process, "guard": command.parent(), "server": server}[victim].kill()
    if victim != "server":
        until(lambda: not is_alive(command) and not is_alive(child))
    project.release("a")
    launch.expect({"driver": -9, None: 130}.get(victim, 0))
    until(lambda: not project.processes())
    assert (project.folder / "graced").exists() == (victim in ("driver", None))
    assert len(project.rows()) == {"guard": 2, "driver": 0}.get(victim, 1)


@pytest.mark.slow
def test_a_stop_does_not_wait_for_an_import(project):
    project.write("../site-packages/endless.py", "import time; open('a.held', 'w').close(); time.sleep(600)")
    chain(project, {"a": ["python", "-c", "import time; time.sleep(600)"]}, "[endless]")
    launch = project.start("+sweep=s")
    project.wait_held("a")
    launch.process.send_signal(signal.SIGINT)
    launch.expect(130)
    assert not project.processes()


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("python3.11 -u -X dev -Werror -m a.b -m", (("python3.11", "-u", "-X", "dev", "-Werror"), "-m", "a.b", ["-m"])),
        ("python -I -c pass", None),
        ("python -m", None),
        ("python absent.py", None),
        ("torchrun -m a", None),
    ],
)
def test_only_what_a_fork_can_run_is_taken_for_a_python_call(argv, expected):
    assert PythonCall.parse(argv.split()) == (expected and PythonCall(*expected))
