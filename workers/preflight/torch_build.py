"""Whether the installed torch can use this machine's GPUs, and what to type if it cannot."""

import importlib.metadata
import importlib.util
import re
import shlex
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from workers.preflight.context import Gpu

# The oldest Linux driver that runs each major release of CUDA.
_MIN_DRIVER = {12: 525, 13: 580}
# torch's builds, the preferred first: uv's name, CUDA's major release, and the range of compute capabilities.
_BUILDS = (("cu130", 13, 7.5, 99.0), ("cu126", 12, 5.0, 9.0))
# These are built for CUDA 13. Beside another torch they fail, and torchvision takes Transformers with it.
_NEED_CUDA_13 = ("vllm", "torchvision", "torchaudio", "torchcodec")


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    architectures: Sequence[str]
    """Such as sm_80, or compute_90 for code that later cards can compile."""
    is_available: bool
    message: str = ""
    """What torch raised or warned of."""


def installed_build() -> TorchBuild:
    """torch itself is asked, since a container's compatibility libraries can make up for an old driver.

    This makes no CUDA context, and so takes nothing of a GPU that another sweep holds.
    """
    try:
        import torch
    except (ImportError, OSError) as error:
        return TorchBuild("", None, [], False, str(error))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    message = " ".join(str(caught[0].message).split()).partition(" (Triggered")[0][:200] if caught else ""
    return TorchBuild(torch.__version__, torch.version.cuda, torch.cuda.get_arch_list(), available, message)


def why_unusable(build: TorchBuild, gpus: Sequence[Gpu]) -> str | None:
    driver = next((int(found[0]) for gpu in gpus if (found := re.match(r"\d+", gpu.driver_version or ""))), None)
    needed = _MIN_DRIVER.get(int(build.cuda.partition(".")[0]), 0) if build.cuda else 0
    built = f"torch {build.version} is built for CUDA {build.cuda}"
    if build.is_available:
        lacking = next((gpu for gpu in gpus if not _has_kernels_for(build, gpu)), None)
        if lacking is None:
            return None
        fault = f"{built}, with no code for the {lacking.name} (compute capability {lacking.compute_capability})."
    elif not build.version:
        fault = f"torch cannot be imported ({build.message})."
    elif build.cuda is None:
        fault = f"torch {build.version} is built without CUDA, so it cannot use the {gpus[0].name}."
    elif driver and driver < needed:
        fault = f"{built}, which needs NVIDIA's driver {needed} or later, and this machine has {driver}."
    else:
        return (
            f"{built}, and finds no GPU although nvidia-smi lists some ({build.message or 'it gives no reason'}). "
            "Reboot if the driver was updated, and start a container with `--gpus all`. Or set device=cpu."
        )
    return f"{fault} {_remedy(gpus, driver)}"


def _has_kernels_for(build: TorchBuild, gpu: Gpu) -> bool:
    if gpu.compute_capability is None or not build.architectures:
        return True
    card = round(gpu.compute_capability * 10)
    found = re.findall(r"(sm|compute)_(\d+)", " ".join(build.architectures))
    return any(int(n) <= card and (kind == "compute" or int(n) // 10 == card // 10) for kind, n in found)


def _remedy(gpus: Sequence[Gpu], driver: int | None) -> str:
    capabilities = [gpu.compute_capability for gpu in gpus if gpu.compute_capability]
    suitable = [(name, cuda) for name, cuda, low, high in _BUILDS if all(low <= c <= high for c in capabilities)]
    if not suitable:
        return (
            "No build of torch suits all of these GPUs. Choose among them with CUDA_VISIBLE_DEVICES, or set device=cpu."
        )
    best = suitable[0][1]
    upgrade = f"Install NVIDIA's driver {_MIN_DRIVER[best]} or later"
    name, cuda = next((build for build in suitable if (driver or sys.maxsize) >= _MIN_DRIVER[build[1]]), ("", 0))
    if not name:
        return f"{upgrade}, or set device=cpu."
    python = shlex.quote(sys.executable)
    commands = [f"{python} -m pip install uv"]
    if cuda < 13 and (unfit := [package for package in _NEED_CUDA_13 if importlib.util.find_spec(package)]):
        commands.append(f"{python} -m pip uninstall --yes {' '.join(unfit)}")
    commands.append(f"{python} -m uv pip install --reinstall-package torch --torch-backend {name} {_requirement()}")
    lead = "To mend it, run:" if cuda == best else f"{upgrade}. Or, to keep this driver and do without vLLM, run:"
    return "\n    ".join([lead, *commands])


def _requirement() -> str:
    try:
        return "torch==" + importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return "torch"
