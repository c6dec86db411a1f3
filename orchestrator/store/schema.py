"""The tables and views of `orchestrator.db`. docs/results.md describes them."""

from typing import Any


def _columns(**names_by_type: str) -> dict[str, Any]:
    types = {"text": str, "integer": int, "real": float}
    return {name: types[kind] for kind, names in names_by_type.items() for name in names.split()}


SWEEP_TABLES = {
    "sweeps": _columns(
        text="sweep status budget device training_mode metric goal best_run_id",
        integer="segment improved anti_hacking_passed",
        real="started_at finished_at",
    ),
    "trials": _columns(text="sweep id state params model_id", integer="rank", real="metric seconds gpu_hours cost_usd"),
    "stages": _columns(
        text="sweep stage key scope state run_ids path result error_message metrics",
        integer="generation reused",
        real="elapsed_seconds cost_usd",
    ),
    "attempts": _columns(
        text="sweep stage key run_ids args reason log host gpus error_message failure_analysis",
        integer="position segment generation attempt returncode",
        real="elapsed_seconds started_at finished_at gpu_hours",
    ),
}
# A metrics file is held once, however many sweeps and trials share it, with one JSON object a step.
METRICS_TABLES = {
    "metric_files": _columns(text="path stamp"),
    "metric_steps": _columns(text="path figures", integer="step"),
}
VIEWS = {
    "trial_results": """
        select t.sweep, t.id as trial, t.state, t.rank, t.params, t.model_id, s.metric as metric_name, s.goal,
               t.metric, t.seconds, t.gpu_hours, t.cost_usd
        from trials t join sweeps s using (sweep)""",
    "trial_attempts": """
        select a.sweep, trial.value as trial, a.stage, a.segment, a.attempt, a.position,
               json_array_length(a.run_ids) as shared_by, a.returncode, a.reason, a.started_at, a.elapsed_seconds,
               a.gpu_hours, a.host, a.log, a.error_message
        from attempts a, json_each(a.run_ids) trial""",
    "trial_metrics": """
        select s.sweep, trial.value as trial, s.stage, m.step, figure.key as name, figure.value as value
        from stages s, json_each(s.run_ids) trial
        join metric_steps m on m.path = s.metrics, json_each(m.figures) figure
        where s.scope = 'trial'""",
}
