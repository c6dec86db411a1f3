"""Setting up and planning on a machine with a GPU, which a stand-in nvidia-smi describes."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.orchestrator.harness import REPOSITORY
from workers import evaluate, rl, sft
from workers.preflight.configs import SHIPPED, find_config
from workers.preflight.context import Context, Gpu, Use
from workers.preflight.gpu_memory import memory_findings
from workers.preflight.torch_build import TorchBuild, why_unusable

NVIDIA_SMI = """\
import sys
card = {"index": "0", "uuid": "GPU-a1", "name": "Tesla T4", "memory.total": "15360", "compute_cap": "7.5"}
card["driver_version"] = "DRIVER"
asked = sys.argv[1].partition("=")[2].split(",")
print("GPU 0: Tesla T4" if sys.argv[1] == "-L" else ", ".join(card[field] for field in asked))
"""
# What the check asks of a CUDA 13 build.
TORCH = """\
from types import SimpleNamespace
__version__, version = "2.13.0+cu130", SimpleNamespace(cuda="13.0")
cuda = SimpleNamespace(is_available=lambda: DRIVER >= 580, get_arch_list=lambda: ["sm_75"] * (DRIVER >= 580))
"""
T4 = Gpu(name="Tesla T4", memory_bytes=15360 * 2**20, compute_capability=7.5, driver_version="580.65.06")
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def with_a_t4(project):
    def install(driver=580):
        program = NVIDIA_SMI.replace("DRIVER", f"{driver}.65.06")
        project.write("bin/nvidia-smi", f"#!{sys.executable}\n{program}").chmod(0o755)
        project.write("site/torch.py", TORCH.replace("DRIVER", str(driver)))
        project.write("site/vllm.py", "")
        project.env["PATH"] = f"{project.folder / 'bin'}{os.pathsep}{project.env['PATH']}"
        project.env["PYTHONPATH"] += f"{os.pathsep}{project.folder / 'site'}"

    return install


def test_make_installs_vllm_where_there_is_a_gpu_and_remembers_a_choice(project, with_a_t4):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        project.write(name, (REPOSITORY / name).read_text())

    def extras(*words):
        environment = {"PATH": project.env["PATH"]}
        said = subprocess.check_output(
            ["make", "-n", "install", *words], cwd=project.folder, env=environment, text=True
        )
        return re.findall(r"\.\[(.*)\]", said)

    with_a_t4()
    assert extras() == ["dev,vllm"]
    project.write("bin/nvidia-smi", "#!/bin/sh\necho No devices were found")
    assert extras() == ["dev"]
    project.write(".venv/.installed", "dev,wandb\n")
    assert (extras(), extras("EXTRAS=dev")) == ([], ["dev"])


def test_qwen_sizes_fits_a_16_gb_card_and_host_and_7b_is_warned_of(project, with_a_t4):
    with_a_t4()
    said = project.run("plan", "--full", "+sweep=qwen_sizes", "model=qwen2_5_0_5b,qwen2_5_1_5b,qwen2_5_3b,qwen2_5_7b")
    stages = said.rpartition("\nrun ")[0].split("\nrun ")[1:]
    on_gpu = [text for text in stages if "GPU" in text.splitlines()[0]]
    assert len(on_gpu) > 20
    assert all("GPU memory: at least" in text for text in on_gpu)
    assert all(("Warning" in text) == ("2-5-7b" in text.splitlines()[0]) for text in on_gpu)
    assert "for the shared vLLM engine" in said
    assert "refused" not in said
    hosts = [float(size) for text in stages if "2-5-7b" not in text for size in re.findall(r"([\d.]+) GB of mem", text)]
    assert 0 < max(hosts) <= 11  # What Ray offers of a 16 GB host that is in use.


def test_an_old_driver_is_refused_before_ray_starts_unless_the_gpu_is_not_wanted(project, with_a_t4):
    with_a_t4(driver=550)
    said = project.run("+sweep=quickstart", code=2)
    assert all(text in said for text in ("driver 580 or later", "has 550", "--torch-backend cu126", "--yes vllm"))
    assert not list(project.root.glob("stages/*")) + list(project.root.glob("sweeps/*/ray.log"))
    assert "refused" not in project.run("plan", "--full", "+sweep=quickstart", "device=cpu")


def test_logical_gpus_are_planned_for_without_torch(project):
    project.write("site/torch.py", "raise SystemExit('imported')")
    project.write("bin/nvidia-smi", "#!/bin/sh\necho No devices were found; exit 6").chmod(0o755)
    env = {"PYTHONPATH": f"{REPOSITORY}:{project.folder / 'site'}", "PATH": str(project.folder / "bin")}
    assert "size of the card is not known" in project.run(
        "plan", "--full", "+sweep=quickstart", "cluster.gpus=2", env=env
    )


def test_a_users_check_is_told_of_the_gpus_and_may_note_warn_and_refuse(project, with_a_t4):
    with_a_t4()
    project.write(
        "check.py",
        """
        import json, os, sys
        context = json.load(open(os.environ["ORCHESTRATOR_CHECK_CONTEXT"]))
        (argv,), (uses,), (gpu,) = json.load(sys.stdin), context["uses"], context["gpus"]
        said = [{"use": n, "warning": f"size {use['upstream']['a'][1]}"} for n, use in enumerate(uses)]
        said.append({os.environ.get("KIND", "note"): f"{gpu['name']} has {gpu['memory_bytes']}"})
        print(json.dumps([said]))
        """,
    )
    project.sweep(
        """
        x: 1
        sweep: {params: {x: [1, 2]}}
        stages:
          a: {cmd: [echo, "${x}"]}
          b: {cmd: [bash, -c, ran $CUDA_DEVICE_ORDER], needs: [a], resources: {gpus: 1}, check: [python, check.py]}
        """
    )
    assert project.run("plan", "--full", "+sweep=s").count(f"Tesla T4 has {15360 * 2**20}") == 2
    assert "stages.b (in trial x-1): Tesla T4" in project.run("+sweep=s", env={"KIND": "refusal"}, code=2)
    assert "Warning: stages.b (in trial x-2): size 2" in project.run("+sweep=s")
    assert project.ran() == ["PCI_BUS_ID"] * 2
    assert "Warning" not in project.run("+sweep=s", env={"KIND": "refusal"})  # Nothing is left to run.


@pytest.mark.parametrize(
    ("cuda", "available", "capability", "driver", "expected"),
    [
        ("13.0", True, 8.9, "580.1", None),
        ("13.0", True, 9.0, "535.1", None),  # With compatibility libraries.
        ("13.0", True, 8.9, "[N/A]", None),
        ("13.0", True, 13.0, "600.1", None),
        (None, False, 8.0, "580.1", "without CUDA.*--torch-backend cu130 torch==2"),
        (None, False, 8.0, "550.1", "without CUDA.*driver 580.*--torch-backend cu126"),
        ("13.0", True, 7.0, "580.1", "no code for.*7.0.*To mend it.*--torch-backend cu126"),
        ("13.0", False, 12.0, "570.1", "Install NVIDIA's driver 580 or later, or set device=cpu"),
        ("13.0", False, 8.0, "470.1", "Install NVIDIA's driver 580 or later, or set device=cpu"),
        ("13.0", False, 8.0, "580.1", "finds no GPU"),
    ],
)
def test_each_unusable_build_has_its_remedy(cuda, available, capability, driver, expected):
    gpu = Gpu(name="card", compute_capability=capability, driver_version=driver)
    why = why_unusable(TorchBuild("2.13.0", cuda, CUDA_13 if available else [], available), [gpu])
    assert re.search(expected, why, re.DOTALL) if expected else why is None


def findings(stage, model, gpus=1, **given):
    upstream = {
        "fetch": ["python", "-m", "workers.fetch", "--id", model],
        "teacher": ["python", "-m", "workers.fetch", "--id", "Qwen/Qwen2.5-7B-Instruct"],
        "sft": ["--lora-rank", str(given.pop("rank", 16))],
        "rl": ["--adapter", "${out:sft}"],
    }
    given |= {} if stage is sft else {"adapter": given.get("adapter", "${out:rl}"), "env": {"reward": "exact"}}
    settings = stage.Settings(model="${out:fetch}", corpus="c", output_dir="o", **given)
    return memory_findings(
        settings, Use(gpus=gpus, upstream=upstream), Context(gpus=[T4], cards=1, card_bytes=T4.memory_bytes)
    )


@pytest.mark.parametrize(
    ("stage", "given", "advice"),
    [
        (sft, {"gpus": 0.25}, "0.25 of a Tesla T4"),
        (sft, {"gradient_checkpointing": False, "max_length": 8192}, "fit with max_length=2048"),
        (rl, {"teacher": "${out:teacher}"}, "or teacher"),
        (rl, {"rank": 1024}, "smaller model"),
        (rl, {"sampler": "vllm", "vllm_memory": 0.9}, "Lower vllm_memory"),
        (evaluate, {"sampler": "vllm", "vllm_memory": 0.1}, "Raise vllm_memory"),
    ],
)
def test_each_setting_that_takes_memory_can_bring_a_warning(monkeypatch, stage, given, advice):
    monkeypatch.setattr("workers.sampling.settings.has_vllm", lambda: True)
    assert "warning" not in findings(stage, "Qwen/Qwen2.5-1.5B-Instruct")
    assert advice in findings(stage, "Qwen/Qwen2.5-1.5B-Instruct", **given)["warning"]


def test_a_config_is_found_in_a_folder_or_the_hub_cache_or_said_to_be_missing(project, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project.folder))
    assert "config.json of some/model is not on this machine" in findings(sft, "some/model")["note"]
    project.write("models--some--model/refs/main", "abc")
    config = project.write("models--some--model/snapshots/abc/config.json", "")
    config.write_text(json.dumps(find_config("Qwen/Qwen2.5-7B-Instruct")))
    assert "warning" in findings(sft, "some/model")
    assert findings(sft, "some/model") == findings(sft, str(config.parent))
    config.write_text('{"n_embd": 768}')
    assert "not a dense decoder" in findings(sft, "some/model")["note"]


def test_the_rank_of_a_saved_adapter_counts_and_a_damaged_one_is_left_to_its_stage(tmp_path):
    def note(**given):
        return findings(rl, "Qwen/Qwen2.5-1.5B-Instruct", **given)["note"]

    assert note(adapter=tmp_path) == note(rank=16) != note(rank=256)
    (tmp_path / "adapter_model.safetensors").touch()
    for config, rank in [('{"r": 256}', 256), ("{", 16), ("[1]", 16)]:
        (tmp_path / "adapter_config.json").write_text(config)
        assert note(adapter=tmp_path) == note(rank=rank)


def test_every_shipped_model_has_a_known_shape():
    assert {yaml.safe_load(path.read_text())["id"] for path in (REPOSITORY / "conf/model").iterdir()} == set(SHIPPED)


def test_a_model_that_overflows_fp16_is_estimated_in_fp32_on_a_card_without_bf16():
    unset, wide, narrow = (findings(sft, "Qwen/Qwen3.5-2B", gpu_dtype=name) for name in (None, "float32", "float16"))
    assert unset == wide != narrow


def test_bf16_is_refused_for_a_card_without_it():
    assert "bfloat16" in findings(sft, "Qwen/Qwen2.5-0.5B-Instruct", gpu_dtype="bfloat16")["refusal"]
