import re

from tests.orchestrator.harness import REPOSITORY
from workers.methods.rl.metrics import batch_metrics


def test_the_example_in_the_docs_plans_and_watches_a_metric_that_rl_writes(project, graph_of):
    [example] = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/reference/search.md").read_text(), re.DOTALL)
    plan = graph_of(example, "cluster.gpus=0").plan
    assert plan.settings.prune.stage in plan.trials[0].stages
    assert plan.settings.prune.metric in batch_metrics({"support": [[]]})
    assert {probe.params["rl.learning_rate"] for probe in plan.probes} >= {2e-5, 1e-3}
