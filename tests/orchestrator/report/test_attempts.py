"""The report's timeline and failures, for a stage on several nodes."""

from orchestrator.report.attempts import failure_blocks, sweep_timeline


def part(attempt, rank):
    place = {"stage": "train", "run_ids": ["t"], "args": ["x"], "host": f"node{rank}", "gpus": [], "segment": 1}
    ending = {"returncode": 1, "reason": "crash", "error_message": "lost", "failure_analysis": None}
    times = {"started_at": 10.0 * attempt, "elapsed_seconds": 5.0}
    return place | ending | times | {"attempt": attempt, "part": rank, "nodes": 2, "log": f"{attempt}.{rank}.log"}


def test_an_attempt_has_a_bar_on_each_node_and_is_counted_once():
    rows = [part(attempt, rank) for attempt in (1, 2) for rank in (0, 1)]
    stage = rows[3] | {"state": "failed", "result": None, "parts": rows[2:]}
    manifest = {"root": "/r", "segment": 1, "commands": rows, "stages": [stage]}
    current, earlier = failure_blocks(manifest, [])
    assert (current.badge, earlier.title) == ("crash", "1 earlier attempt failed")
    charts, totals = sweep_timeline(manifest)
    assert (charts.charts[0]["lanes"], len(charts.charts[0]["attempts"])) == (["node0", "node1"], 4)
    assert [cell.text for cell in totals.blocks[0].rows[0][:3]] == ["train", "2", "2"]
