import pytest

from orchestrator.run.guard.diagnosis import diagnose_exit, last_lines


@pytest.mark.parametrize(
    ("line", "reason", "analysis"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "oom", "GPU memory"),
        ("RuntimeError: CUDA error: out of memory", "oom", "GPU memory"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "oom", "host memory"),
        ("MemoryError", "oom", "host memory"),
        ("ModuleNotFoundError: No module named 'trl'", "exit", "module is missing"),
        ("bash: line 1: accelerate: command not found", "exit", "program is missing"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'a.csv'", "exit", "file is missing"),
        ("huggingface_hub.errors.GatedRepoError: 401 Client Error.", "exit", "gated"),
        ("OSError: We couldn't connect to 'https://huggingface.co' to load the files", "exit", "unreachable"),
        ("error: cannot get the data set openai/gsm8k: 403 Forbidden", "exit", "unreachable"),
        ("OSError: [Errno 28] No space left on device", "exit", "disk is full"),
        ("error: non-finite loss at step 3", "exit", "non-finite"),
        ("ValueError: loss is NaN", "exit", "non-finite"),
        ("DistNetworkError: The server socket has failed to listen. EADDRINUSE", "exit", "port is in use"),
        ("KeyError: 'label'", "exit", "See its log"),
    ],
)
def test_the_cause_is_found_between_noise(line, reason, analysis):
    lines = ["falling back (No module named 'flash_attn')", "step 1 loss 0.5", line, "shutting down"]
    diagnosis = diagnose_exit(1, lines, oom_killed=False, disk_full=False)
    assert (diagnosis.reason, diagnosis.error_message) == (reason, f"Exit code 1: {line}")
    assert analysis in diagnosis.failure_analysis


@pytest.mark.parametrize(("oom_killed", "reason"), [(True, "oom"), (False, "exit")])
def test_sigkill_is_called_oom_only_if_the_kernel_killed_something(oom_killed, reason):
    assert diagnose_exit(-9, [], oom_killed=oom_killed, disk_full=False).reason == reason


def test_quoted_lines_cannot_steer_the_terminal(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"10%\r50%\r\x1b[31m100%\x1b[0m\r\n\x1b]0;title\x07\xff\x00done\n")
    assert last_lines(log) == ["100%", "\ufffddone"]
