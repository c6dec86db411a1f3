import os
import subprocess
import sys

PASSES_OF_MANY_SIZES = """
import psutil, torch
from workers.models.linear import use_onednn

torch.set_num_threads(1)
layer, rows = torch.nn.Linear(576, 192).requires_grad_(False), torch.ones(800, 576)
use_onednn(layer)
before = psutil.Process().memory_info().rss
for count in range(800, 100, -1):
    layer(rows[:count])
print(psutil.Process().memory_info().rss - before)
"""


def test_passes_of_many_sizes_do_not_fill_memory_with_kernels():
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    assert int(subprocess.check_output([sys.executable, "-c", PASSES_OF_MANY_SIZES], env=env)) < 150e6
