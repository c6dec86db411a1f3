import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from workers.models.cpu import matmul

pytestmark = pytest.mark.skipif(not matmul.on_x86(), reason="needs an x86 CPU")

PASSES_OF_MANY_SIZES = """
import psutil, torch
from workers.models.cpu import matmul
from workers.models.cpu.layers import fuse_layers

matmul.USES_MKL = False
torch.set_num_threads(1)
layer, rows = torch.nn.Linear(576, 192).requires_grad_(False), torch.ones(800, 576)
fuse_layers(layer)
before = psutil.Process().memory_info().rss
for count in range(800, 100, -1):
    layer(rows[:count])
print(psutil.Process().memory_info().rss - before)
"""


def test_passes_of_many_sizes_do_not_fill_memory_with_kernels():
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    assert int(subprocess.check_output([sys.executable, "-c", PASSES_OF_MANY_SIZES], env=env)) < 150e6


@pytest.mark.parametrize("few_rows", [False, True])
@pytest.mark.parametrize("shape", [(30, 20), (250, 20), (20, 250)], ids=str)
@pytest.mark.parametrize("held_in", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.usefixtures("either_library")
def test_every_way_to_multiply_gives_the_product_in_fp32(few_rows, shape, held_in, monkeypatch):
    monkeypatch.setattr(matmul, "_UPCAST_CHUNK", 100)
    rows, weight = torch.randn(16, shape[1]), torch.randn(shape).to(held_in)
    product = matmul.matmul(rows, weight, few_rows=few_rows)
    torch.testing.assert_close(product, (rows.double() @ weight.double().T).float(), atol=1e-4, rtol=0)


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.mkl.is_available(), reason="needs Linux and MKL")
def test_mkl_is_chosen_unless_it_would_leave_avx512_unused():
    processor = Path("/proc/cpuinfo").read_text()
    assert matmul.USES_MKL is ("GenuineIntel" in processor or "avx512vl" not in processor)
