"""The shipped tools sweep, on a miniature."""

from pathlib import Path

import pytest

from workers.stage.files import read_jsonl


@pytest.mark.slow
def test_the_tools_sweep_rehearses_to_a_card_that_says_how_to_prompt_the_agent(project):
    off = [f"stages.{name}.enabled=false" for name in ("check_sft", "benchmark")]
    launch = ["+sweep=tools", "budget=rehearsal", "cluster.cpus=2", "cluster.dashboard=false", *off]
    said = project.run(*launch, env={"HF_HUB_OFFLINE": "1"})
    folder = {name: Path(project.stage(name, name="tools")["path"]) for name in ("sft", "evaluate", "report")}
    assert "written in the plain form" in said
    assert '⟦<call>order {"number": ' in Path(project.stage("sft", name="tools")["log"]).read_text()
    played = next(read_jsonl(folder["evaluate"] / "predictions/test.jsonl"))
    assert [tool["function"]["name"] for tool in played["conversation"][1]["tools"]] == ["order", "subtract"]
    assert played["parts"].keys() >= {"exact", "tool_calls", "tool_failures"}
    assert "<result>" in (folder["report"] / "README.md").read_text()
