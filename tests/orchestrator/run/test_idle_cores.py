from types import SimpleNamespace

import pytest

from orchestrator.run.attempts import idle_cores


@pytest.mark.parametrize(("cores", "offered"), [(100_000, "4\n"), (1, None)])
def test_unreserved_cores_are_lent_unless_the_machine_is_busy_and_taken_back(tmp_path, monkeypatch, cores, offered):
    def attempt(name, gpus=()):
        command = SimpleNamespace(gpus=gpus, service=None, threads=1, cpus_file=tmp_path / name)
        return SimpleNamespace(command=command, submitted_at=0)

    def offers():
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    monkeypatch.setattr(idle_cores, "_REVIEW_SECONDS", 0)
    monkeypatch.setattr(idle_cores, "os", SimpleNamespace(cpu_count=lambda: cores))
    lender, attempts = idle_cores.IdleCores(), [attempt("a"), attempt("b"), attempt("on a GPU", ["0"])]
    lender.lend(attempts, 7)
    assert offers() == (dict.fromkeys("ab", offered) if offered else {})
    lender.lend(attempts, 0)
    assert offers() == {}
