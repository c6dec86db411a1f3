"""What torchrun starts for each rank: `python -m workers.training.rank_main NODE NODES MODULE ARGUMENT...`."""

import atexit
import os
import runpy
import sys


def main() -> None:
    node, nodes, module = int(sys.argv.pop(1)), int(sys.argv.pop(1)), sys.argv.pop(1)
    # Each node has a torchrun of its own, which counts only that node's ranks.
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    os.environ |= {"RANK": str(node * local + int(os.environ["LOCAL_RANK"])), "WORLD_SIZE": str(nodes * local)}
    os.environ |= {"GROUP_RANK": str(node), "GROUP_WORLD_SIZE": str(nodes)}
    code = 1
    atexit.register(lambda: _exit_before_teardown(code))  # The first to be registered is the last to run.
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise


def _exit_before_teardown(code: int) -> None:
    """gloo's threads free a collective's tensors some time after it has returned, and take the GIL to do so.

    If Python is being torn down by then, it ends such a thread inside a C++ destructor, which aborts the process. Only
    the process group's destructor waits for those threads. `destroy_process_group` does not reach it while FSDP or a
    traceback still refers to the group. So on a CPU the teardown is left out, as it is in multiprocessing's children.
    """
    if (torch := sys.modules.get("torch")) and not torch.cuda.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    main()
