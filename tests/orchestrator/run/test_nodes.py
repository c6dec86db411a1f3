"""What needs no cluster of a stage on several nodes. test_cluster.py runs such stages."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Invocation
from orchestrator.run.guard.diagnosis import diagnose_exit, has_lost_a_peer
from orchestrator.run.launch import Launch
from orchestrator.run.preview import preview

SERVED = """
services: {judge: {cmd: [serve, "${port:}"], local: true, optional: true}}
stages: {a: {cmd: [train], args: {url: "${service:judge}"}, unkeyed: [url], resources: {gpu_memory: auto}}}
"""


def test_nodes_change_no_key_take_whole_cards_and_leave_out_an_optional_local_service(graph_of):
    (one,), (two,) = (graph_of(SERVED, f"stages.a.resources.nodes={n}").nodes.values() for n in (1, 2))
    assert one.bound.result == two.bound.result
    assert [(len(node.spec.services), node.spec.asks_check_for_gpu_memory) for node in (one, two)] == [(1, 1), (0, 0)]
    assert two.spec.resources.describe() == "2 nodes with 1 CPU, 1 GPU each"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("stages.a.resources.nodes=0", "stages.a.resources.nodes: expected a whole number from 1"),
        ("services.judge.resources.nodes=2", "a service runs on one node"),
        ("stages.a.resources.nodes=2 services.judge.optional=false", "judge is local to one"),
    ],
)
def test_what_cannot_run_on_several_nodes_is_refused(graph_of, overrides, words):
    with pytest.raises(UsageError, match=words):
        graph_of(SERVED, *overrides.split())


@pytest.mark.parametrize(
    ("asked", "words"), [("{nodes: 2}", "this Ray has only one node"), ("{cpus: 3}", "the most on any node is 2 CPUs")]
)
def test_a_plan_shows_what_the_embedded_ray_would_refuse(graph_of, asked, words):
    graph = graph_of("stages: {a: {cmd: [train], resources: " + asked + "}}")
    with Launch(Invocation("s", ["cluster.cpus=2"])) as launch:
        (refusal,) = preview(launch, graph).refusals
    assert words in refusal


def test_a_ranks_own_error_counts_before_the_broken_connections_that_follow():
    own, broken = "[rank1]: ValueError: bad batch", "[rank0]: RuntimeError: [gloo] Connection closed by peer"
    assert (has_lost_a_peer([broken]), has_lost_a_peer([own, broken])) == (True, False)
    assert diagnose_exit(1, [own, broken], oom_killed=False, disk_full=False).error_message == f"Exit code 1: {own}"
