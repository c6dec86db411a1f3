import functools
import itertools
import math
import threading
from types import SimpleNamespace

import pytest
import torch

from workers import rl, sft
from workers.models.cpu import idle_cores, matmul
from workers.stage.files import read_jsonl

pytestmark = pytest.mark.skipif(not (matmul.on_x86() and idle_cores._CAN_SET_THREADS), reason="needs an x86 CPU")

ROWS, WEIGHT = torch.ones(3, 4), torch.ones(5, 4)


@pytest.fixture
def cpus(tmp_path, monkeypatch):
    """The file of a stage with one thread on eight cores. It is read for each product, however small or slow."""
    torch.set_num_threads(1)
    monkeypatch.setenv("ORCHESTRATOR_CPUS_FILE", str(tmp_path / "cpus"))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(idle_cores, "_loan", idle_cores._loan.__wrapped__)
    monkeypatch.setattr(idle_cores, "_MIN_WEIGHT_SIZE", 0)
    monkeypatch.setattr(idle_cores, "_seconds_alone", {})
    return tmp_path / "cpus"


def threads_of(calls, product=lambda rows, weight: rows @ weight.T, weight=WEIGHT):
    """The threads of each time that the product is computed, for the same operands given again and again."""
    seen = []

    def watched(*operands):
        seen.append(torch.get_num_threads())
        return product(*operands)

    for _ in range(calls):
        assert torch.equal(idle_cores.borrowing(watched, ROWS, weight), product(ROWS, weight))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("stage", [sft, rl])
@pytest.mark.usefixtures("either_library")
def test_training_while_cores_come_and_go_gives_the_same_bytes(
    stage, miniature, echo_corpus, echo_sft, cpus, tmp_path, monkeypatch
):
    def train(folder):
        settings = {"model": miniature(), "corpus": echo_corpus, "output_dir": folder, "learning_rate": 1e-3}
        if stage is rl:
            settings |= {"adapter": echo_sft, "env": {"reward": "exact"}, "max_tokens": 3, "max_steps": 3}
        stage.run(stage.Settings(**settings, device="cpu", batch_size=24 if stage is rl else 4))
        assert all(row["grad_norm"] > 0 for row in read_jsonl(folder / "metrics.jsonl"))
        return (folder / "adapter/adapter_model.safetensors").read_bytes(), (folder / "result.json").read_bytes()

    alone, seen = train(tmp_path / "alone"), []
    texts = itertools.cycle(["2", "2", "4", "4", "", "3", "3", "1"])

    def watched(product, *operands):
        seen.append(torch.get_num_threads())
        cpus.write_text(next(texts))
        return product(*operands)

    for name in ("_FEW_ROWS", "_MANY_ROWS"):
        monkeypatch.setattr(matmul, name, functools.partial(watched, getattr(matmul, name)))
    assert train(tmp_path / "borrowing") == alone
    assert set(seen) == {1, 2, 3, 4}
    # More than the comparisons.
    assert sum(threads > 1 for threads in seen) > len(idle_cores._seconds_alone)


def test_a_product_borrows_once_it_has_been_compared(cpus):
    cpus.write_text("3\n")
    assert threads_of(3) == [1, 3, 3, 3]


def test_a_product_that_the_threads_change_does_not_borrow(cpus):
    cpus.write_text("3")
    assert threads_of(3, lambda rows, weight: rows @ weight.T + torch.get_num_threads()) == [1, 3, 1, 1]


def test_a_product_of_zeros_is_no_comparison(cpus):
    cpus.write_text("3")
    assert threads_of(2, weight=torch.zeros(5, 4)) == [1, 1]


def test_rows_that_were_zero_in_the_comparison_are_compared_again(cpus):
    def product(rows, weight):
        return rows @ weight.T * torch.tensor([[1], [1], [torch.get_num_threads()]])

    cpus.write_text("3")
    idle_cores.borrowing(product, ROWS * torch.tensor([[1], [1], [0]]), WEIGHT)
    assert torch.equal(idle_cores.borrowing(product, ROWS, WEIGHT), ROWS @ WEIGHT.T)


@pytest.mark.parametrize("text", [None, "", "many", "1", "-2"])
def test_without_more_cores_in_the_file_nothing_is_borrowed(cpus, text):
    if text is not None:
        cpus.write_text(text)
    assert threads_of(2) == [1, 1]


def test_ranks_share_the_cores(cpus, monkeypatch):
    cpus.write_text("6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert threads_of(1) == [1, 3]


@pytest.mark.parametrize(("seconds_to_lose", "threads"), [(0, [1, 3, 3, 1]), (math.inf, [1, 3, 3, 3])])
def test_a_loan_that_costs_time_ends(cpus, monkeypatch, seconds_to_lose, threads):
    loan, clock = idle_cores._Loan(3, seconds_to_lose), (tick**2 for tick in itertools.count())
    monkeypatch.setattr(idle_cores, "_loan", lambda _: loan)
    monkeypatch.setattr(idle_cores, "time", SimpleNamespace(perf_counter=clock.__next__))
    assert threads_of(3) == threads


def test_a_thread_that_starts_during_a_loan_does_not_inherit_it(cpus):
    seen = []

    def product(rows, weight):
        thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        return rows @ weight.T

    cpus.write_text("3")
    assert threads_of(1, product) == [1, 3]
    assert set(seen) == {1}
