"""The card's request, without an engine. tests/workers/sampling/test_vllm_engine.py sends it to a real one."""

import json
import shlex

import pytest
from transformers import AutoTokenizer

from tests.workers.inference.trial import TOOLS, serving_in
from workers.publishing.privacy import Scrubber
from workers.publishing.promotion import _files_to_upload

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "served"), [({"merges": True}, ["$BASE", "model"]), ({"tuning": "full", "tools": TOOLS}, ["model"])]
)
def test_each_kind_of_weights_has_a_line_whose_request_makes_the_evaluations_prompt(trained, options, served):
    best, by_evaluation = trained(**options)
    lines, _, request = serving_in((best / "README.md").read_text())
    assert [shlex.split(line)[2] for line in lines] == served
    request["messages"][-1]["content"] = "Say: y a"
    for words in map(shlex.split, lines):
        kwargs = json.loads(words[words.index("--default-chat-template-kwargs") + 1])
        tokens = AutoTokenizer.from_pretrained(best / "model").apply_chat_template(
            request["messages"], add_generation_prompt=True, **kwargs, **request.get("chat_template_kwargs", {})
        )
        assert (tuple(tokens["input_ids"]), request["max_tokens"]) in by_evaluation


def test_an_upload_keeps_the_request_and_the_prompt_but_no_local_path(trained):
    best, _ = trained(tuning="full", tools=TOOLS)
    files = _files_to_upload(best, Scrubber({}))
    assert serving_in(files["README.md"].decode()) == serving_in((best / "README.md").read_text())
    local = json.loads((best / "prompting.json").read_text())
    assert local["base_folder"]
    assert local["tool_code"]
    assert json.loads(files["prompting.json"]) == local | {"base_folder": None, "tool_code": None}
