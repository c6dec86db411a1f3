"""report and publish, for a sweep that ran nothing after training. tests/test_pipeline.py has the whole one."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.hub_stand_in import COMMIT, Handler, running_hub
from workers import publish as publishing
from workers import report, sft
from workers.models.artifact import find_trained
from workers.publishing.privacy import Scrubber
from workers.stage.files import read_result, write_json, write_jsonl, write_result


class ServingHandler(Handler):
    """Also lists the repository's files, and serves them."""

    def answer(self, hub, body):
        status, answer = super().answer(hub, body)
        if self.path == "/api/models/me/model":
            answer["siblings"] = [{"rfilename": name} for name in hub.files]
        return status, answer

    def do_GET(self):
        if "/resolve/" not in self.path:
            return super().do_GET()
        content = self.server.files[self.path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "cache") as hub:
        hub.RequestHandlerClass = ServingHandler
        yield hub


@pytest.fixture
def trials(echo_sft, tmp_path):
    write_result(tmp_path / "fetch", {"model": "maker/base", "source": "hub", "revision": "abc"})
    stages = {"fetch": {"path": str(tmp_path / "fetch")}, "sft": {"path": str(echo_sft)}}
    trial = {"id": "default", "params": {}, "metric": None, "stages": stages}
    write_json(tmp_path / "trials.json", {"sweep": "s", "metric": None, "best": "default", "trials": [trial]})
    return tmp_path / "trials.json"


@pytest.fixture
def publish(hub, trials, echo_sft, tmp_path):
    write_json(tmp_path / "status.json", {"status": "running"})

    def run(*words):
        argv = [sys.executable, "-m", "workers.publish", "--trials", trials, "--adapter", echo_sft]
        argv += ["--manifest", tmp_path / "status.json", "--target", tmp_path / "best", "--output-dir", tmp_path]
        return subprocess.run([*argv, *words], env=os.environ | hub.env, capture_output=True, text=True)

    return run


def test_a_card_names_the_base_model_and_settings_and_shows_no_figure_that_was_not_measured(trials, tmp_path):
    report.run(report.Settings(trials=trials, output_dir=tmp_path, license="mit"))
    card = ModelCard((tmp_path / "README.md").read_text())
    assert (card.data.base_model, card.data.license, card.data.eval_results) == ("maker/base", "mit", None)
    assert "| `learning_rate` | `0.01` |" in card.text
    assert "## Results" not in card.text


@pytest.fixture
def card_of(trials, tmp_path):
    """The card of a sweep of two trials, whose best has these results too."""

    def write(metric=None, **results):
        document = json.loads(trials.read_text())
        best = document["trials"][0] | {"rank": 1, "state": "ok"}
        for stage, result in results.items():
            write_result(tmp_path / stage, result)
            best["stages"][stage] = {"path": str(tmp_path / stage)}
        write_json(trials, document | {"metric": metric, "trials": [best, best | {"id": "other", "rank": 2}]})
        report.run(report.Settings(trials=trials, output_dir=tmp_path))
        return ModelCard((tmp_path / "README.md").read_text())

    return write


@pytest.mark.parametrize(
    ("test", "wanted"),
    [("hub maker/sums", "maker/sums"), ("mine.jsonl", "custom"), ("hub .", "custom"), (None, "custom")],
)
def test_a_score_is_filed_only_under_the_data_set_whose_test_rows_gave_it(card_of, test, wanted):
    given = {"train": "hub maker/sums", "test": test}
    counts = {"revision": None, "rows_read": 9, "rows_kept": 9}
    sources = [{"split": split, "source": source, **counts} for split, source in given.items() if source]
    final = {"problems": 9, "accuracy": 0.5, "loss": None, "miniature": False, "k": 0, "recipe": {}, "splits": {}}
    data = card_of(corpus={"sources": sources, "splits": {}}, evaluate=final).data
    assert (data.datasets, data.eval_results[0].dataset_type) == (["maker/sums"], wanted)


@pytest.mark.parametrize(("metric", "warned"), [("evaluate.accuracy", True), ("evaluate.validation_accuracy", False)])
def test_a_card_says_when_its_trial_was_chosen_on_the_test_split(card_of, metric, warned):
    assert ("Chosen on the test split" in card_of(metric).text) == warned


def test_a_card_claims_no_robustness_to_a_perturbation_that_changed_no_prompt(card_of):
    same = {"accuracy": 0.5, "problems": 9, "drop": 0.0}
    kinds = {"typos": same | {"changed": 0}, "case": same | {"changed": 9}}
    text = card_of(robustness={"measure": "accuracy", "perturbations": list(kinds), "clean": same, **kinds}).text
    assert "| typos | 0 | 0.500 | not measured |\n| case | 9 | 0.500 | +0.000 |" in text


@pytest.mark.parametrize("words", [[], ["--repo-id", "me/model", "--no-upload"]])
def test_promotion_alone_never_asks_the_hub(publish, hub, words, tmp_path):
    assert publish(*words).returncode == 0
    assert (hub.paths, read_result(tmp_path)["uploaded"]) == ([], False)
    assert json.loads((tmp_path / "best/trial.json").read_text())["trial"] == "default"


def test_an_upload_of_another_tuning_takes_the_place_of_the_last(publish, hub, miniature, echo_corpus, tmp_path):
    stage = tmp_path / "full"
    sft.run(sft.Settings(model=miniature(), corpus=echo_corpus, output_dir=stage, device="cpu", tuning="full"))
    hub.files["adapter_config.json"] = b"{}"
    refused = publish("--repo-id", "me/model", "--adapter", stage)
    assert (refused.returncode, list(hub.files)) == (1, ["adapter_config.json"])
    assert "its adapter_config.json came from elsewhere" in refused.stderr

    assert publish("--repo-id", "me/model").returncode == 0
    assert publish("--repo-id", "me/model", "--adapter", stage).returncode == 0
    assert hub.files["model.safetensors"] == (stage / "model/model.safetensors").read_bytes()
    assert {"config.json", "tokenizer.json", "generation_config.json", "chat_template.jinja"} <= set(hub.files)
    assert not [name for name in hub.files if name.startswith("adapter")]
    assert not (tmp_path / "best/adapter").exists()
    assert find_trained(tmp_path / "best").digest == find_trained(stage).digest

    assert publish("--repo-id", "me/model").returncode == 0
    assert {"config.json", "model.safetensors"}.isdisjoint(hub.files)


def test_an_upload_is_private_and_holds_the_very_weights(publish, hub, echo_sft, tmp_path):
    done = publish("--repo-id", "me/model")
    assert done.returncode == 0, done.stderr
    assert (hub.private, read_result(tmp_path)["commit"]) == (True, COMMIT)
    assert hub.files["adapter_model.safetensors"] == (echo_sft / "adapter/adapter_model.safetensors").read_bytes()


@pytest.fixture
def publish_as(publish, trials, tmp_path):
    """Publishes a trial that is named after its budget, and returns the result."""

    def run(budget, *words):
        document = json.loads(trials.read_text())
        best = document["trials"][0] | {"id": str(budget)}
        write_json(trials, document | {"budget": budget, "best": best["id"], "trials": [best]})
        done = publish("--output-dir", tmp_path / "out", *words)
        assert done.returncode == 0, done.stderr
        return read_result(tmp_path / "out")

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("real", "dry"), [("full", "smoke"), (None, "rehearsal")])
def test_a_dry_run_is_promoted_beside_a_real_winner_and_not_uploaded(publish_as, publish, hub, tmp_path, real, dry):
    publish_as(real)
    winner = contents(tmp_path / "best")
    result = publish_as(dry, "--repo-id", "me/model")
    assert (result["uploaded"], hub.paths) == (False, [])
    assert f"budget={dry} is in {tmp_path / 'out/best'}, and nothing was uploaded" in result["highlights"][0]
    assert json.loads((tmp_path / "out/best/trial.json").read_text())["budget"] == dry
    assert "another --output-dir" in publish("--output-dir", tmp_path).stderr
    assert contents(tmp_path / "best") == winner


def test_any_run_replaces_a_dry_one_locally_and_on_the_hub(publish_as, hub, tmp_path):
    hub.files[".gitattributes"] = b""
    for budget, recorded in [("rehearsal", "rehearsal"), ("smoke", "smoke"), ("full", None)]:
        assert publish_as(budget, "--repo-id", "me/model")["uploaded"]
        for record in map(json.loads, (hub.files["trial.json"], (tmp_path / "best/trial.json").read_bytes())):
            assert (record["trial"], record.get("budget")) == (budget, recorded)


@pytest.mark.parametrize(
    "files", [{"trial.json": b'{"trial": "real"}'}, {"trial.json": b"damaged"}, {"adapter_model.safetensors": b"mine"}]
)
def test_a_smoke_run_leaves_a_real_model_on_the_hub_alone(publish_as, hub, tmp_path, files):
    hub.private, hub.files = True, dict(files)
    result = publish_as("smoke", "--repo-id", "me/model")
    assert (result["uploaded"], hub.files) == (False, files)
    assert "me/model: it holds a real model" in result["alerts"][0]
    assert json.loads((tmp_path / "best/trial.json").read_text())["trial"] == "smoke"


PASSED = {"improved": True, "anti_hacking_passed": True, "measure": "accuracy"}


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        ({"compare": PASSED}, None),
        ({"compare": PASSED | {"anti_hacking_passed": None, "measure": "loss"}}, None),
        ({"fetch": {"source": "miniature"}}, None),
        ({"compare": PASSED | {"anti_hacking_passed": False}}, "anti_hacking_passed failed"),
        ({"compare": PASSED | {"improved": None}}, "improved was not measured"),
        ({}, "anti_hacking_passed was not measured"),
    ],
)
def test_required_gates_hold_back_the_upload_but_not_the_promotion(
    trials, echo_sft, tmp_path, monkeypatch, results, reason
):
    uploads = []
    monkeypatch.setattr("workers.publish.upload", lambda repo, *_, **__: uploads.append(repo) or {"url": ""})
    document = json.loads(trials.read_text())
    for stage, result in results.items():
        write_result(tmp_path / stage, result)
        document["trials"][0]["stages"][stage] = {"path": str(tmp_path / stage)}
    write_json(trials, document)
    paths = {"trials": trials, "adapter": echo_sft, "manifest": trials, "target": tmp_path / "best"}
    gates = ["improved", "anti_hacking_passed"]
    publishing.run(publishing.Settings(**paths, output_dir=tmp_path, repo_id="me/model", require=gates))
    result = read_result(tmp_path)
    assert (uploads, result["uploaded"]) == (([], False) if reason else (["me/model"], True))
    assert (tmp_path / "best/adapter/adapter_config.json").is_file()
    if reason:
        assert reason in result["alerts"][0]
        assert "publish.require=null" in result["alerts"][0]


def test_a_card_opens_with_the_harm_that_training_did(card_of):
    figures = {"policy": "rl", "exploit_rate": None, "sft_gain": -0.25, "validation_sft_gain": -0.5}
    text = card_of(compare=PASSED | figures | {"alerts": ["SFT surely lowered validation accuracy"]}).text
    assert "**SFT surely lowered validation accuracy.**" in text.partition("##")[0]
    assert "| of SFT alone, over the base model | -0.500 | -0.250 |" in text


def test_a_public_repository_gets_nothing_until_the_user_says_so(publish, hub):
    hub.private = False
    done = publish("--repo-id", "me/model")
    assert (done.returncode, hub.files, "publish.private=false" in done.stderr) == (1, {}, True)
    assert publish("--repo-id", "me/model", "--no-private").returncode == 0
    assert "adapter_config.json" in hub.files


def test_a_bad_repository_id_and_a_folder_of_the_users_are_refused(publish, tmp_path):
    assert publish("--repo-id", "me/my model").returncode == 2
    write_json(tmp_path / "best/notes.json", {})
    assert "Move them away" in publish().stderr
    assert (tmp_path / "best/notes.json").exists()


def test_the_cards_snippet_runs_and_prompts_the_model_as_training_did(card_of, miniature, echo_sft, tmp_path):
    base = shutil.copytree(miniature(), tmp_path / "base")
    template = base / "chat_template.jinja"
    template.write_text("{{ mood }}" + template.read_text())
    system, recipe = 'Say "a".\nBe brief.', {"chat_template_kwargs": {"mood": False}, "max_tokens": 2}
    write_jsonl(tmp_path / "corpus/test.jsonl", [{"messages": [{"role": "system", "content": system}]}] * 2)
    fetched = {"model": str(base), "source": "hub"}
    text = card_of(fetch=fetched, corpus={}, sft={"recipe": recipe, "steps": 1}).text
    names = {"ADAPTER": str(echo_sft / "adapter"), "PROMPT": "a"}
    exec(text.partition("```python")[2].partition("```")[0], names)
    prompt = names["tokenizer"].decode(names["inputs"]["input_ids"][0])
    assert prompt.startswith(f"False<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\na<|im_end|>")


def test_an_upload_without_a_card_leaves_no_older_one(publish, hub):
    hub.files["README.md"] = b"Accuracy 0.99"
    assert publish("--repo-id", "me/model").returncode == 0
    assert b"without a model card" in hub.files["README.md"]


def test_an_upload_holds_no_secret_host_or_local_path(publish, hub, trials, echo_sft, tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "tulip*Garden")
    adapter = shutil.copytree(echo_sft, tmp_path / "trained") / "adapter"
    config = json.loads((adapter / "adapter_config.json").read_text())
    write_json(adapter / "adapter_config.json", config | {"base_model_name_or_path": "/srv/ingrid/my models/base"})
    warnings = [
        "gpu-07 read /srv/ingrid/a.csv with tulip*Garden",
        "asked http://u:orchid@10.1.2.3:80/v1 and was refused",
    ]
    write_result(tmp_path / "merge", {"warnings": warnings})
    params = {"data": "/srv/ingrid/rows.jsonl", "judge.api_key": "lily", "lr": 0.1}
    best = json.loads(trials.read_text())["trials"][0] | {"id": "data-srv-ingrid-rows_key-lily", "params": params}
    best["stages"]["merge"] = {"path": str(tmp_path / "merge")}
    write_json(trials, {"sweep": "s", "metric": None, "best": best["id"], "trials": [best]})
    report.run(report.Settings(trials=trials, output_dir=tmp_path))
    row = {"args": ["x", "--token", "crocus-bulb"], "host": "gpu-07.lab.test", "run_ids": [best["id"]], "returncode": 0}
    stage = {"path": str(tmp_path), "result": {"said": "crocus-bulb on gpu-07.lab.test", "first_token": 0.5}}
    trial = {"id": best["id"], "params": params}
    manifest = {"root": str(tmp_path), "commands": [row], "stages": [stage], "trials": [trial]}
    write_json(tmp_path / "status.json", manifest)

    done = publish("--repo-id", "me/model", "--card", tmp_path, "--adapter", adapter.parent)
    assert done.returncode == 0, done.stderr
    texts = {name: content.decode() for name, content in hub.files.items() if not name.endswith(".safetensors")}
    private = ["ingrid", "tulip", "orchid", "lily", "crocus", "gpu-07", "lab.test", "10.1.2.3", str(tmp_path)]
    assert [(name, word) for name, text in texts.items() for word in private if word in text] == []
    assert json.loads(texts["adapter_config.json"]) == config | {"base_model_name_or_path": "base"}
    assert json.loads(texts["trial.json"])["params"] == {"data": "rows.jsonl", "judge.api_key": "***", "lr": 0.1}
    status = json.loads(texts["status.json"])
    assert status["commands"] == [{"args": None, "host": None, "run_ids": ["trial-1"], "returncode": 0}]
    assert status["stages"][0]["result"] == {"said": "*** on HOST", "first_token": 0.5}
    assert "HOST read a.csv with ***" in texts["README.md"]
    assert json.loads((tmp_path / "best/trial.json").read_text())["params"] == params


def test_the_whole_sweep_is_scrubbed_as_the_latest_launch_is():
    def view(*names):
        trials = [{"id": f"key-{name}", "params": {"judge.api_key": name}} for name in names]
        private = {"args": ["x"], "overrides": ["a=b"], "host": "gpu-07", "error_message": "no such table: patients"}
        stages = [private | {"run_ids": [trial["id"]]} for trial in trials]
        return {"trials": trials, "stages": stages, "best_run_id": trials[0]["id"]}

    public = Scrubber(view("lily") | {"whole_sweep": view("iris", "lily")}).manifest()
    whole = public["whole_sweep"]
    assert (whole["trials"][1:], whole["stages"][1:]) == (public["trials"], public["stages"])
    assert (public["best_run_id"], whole["best_run_id"]) == ("trial-1", "trial-2")
    assert whole["trials"][0] == {"id": "trial-2", "params": {"judge.api_key": "***"}}
    assert whole["stages"][0] == dict.fromkeys(("args", "overrides", "host", "error_message")) | {
        "run_ids": ["trial-2"]
    }


def test_a_services_command_and_a_stages_parts_are_not_uploaded():
    service = {"stage": "judge", "args": ["serve", "--for", "ingrid"], "error_message": "no such table: patients"}
    stage = {"parts": [{"host": "gpu-07", "log": "a.log"}], "result": {"said": "on gpu-07"}}
    public = Scrubber({"services": [service], "stages": [stage]}).manifest()
    assert public["services"] == [{"stage": "judge", "args": None, "error_message": None}]
    assert public["stages"] == [{"parts": None, "result": {"said": "on HOST"}}]


def test_what_is_not_private_is_uploaded_as_it_is(card_of):
    kept = ["Be brief. /no_think </think> 1/2/3", "maker/base", "https://huggingface.co/maker/base", "torch 2.13.0"]
    kept += [str(card_of("evaluate.accuracy")), {"eos_token": "<|im_end|>", "api_key_env": "MY_KEY", "key": "0a1b2c3d"}]
    kept += [{"answer_key": "solution"}, "The solution has 10 lines"]
    assert Scrubber({"results": [*kept, {"host": "10.0.0.1"}]}).value(kept) == kept


@pytest.mark.parametrize(
    "odd",
    ["a`b``c", "`x | y\\", "<img src=x> &amp; ![i](u) **b** _i_ ~~s~~", "one\n\n# two\n```", "red\x1b[31m\x07\x9b"],
)
def test_a_users_text_stays_text_in_the_card(card_of, odd):
    def parsed(word):
        source = {"split": word, "source": word, "revision": word, "rows_read": 1, "rows_kept": 1}
        said = {name: [word] for name in ("alerts", "highlights", "failures", "warnings")}
        card = card_of(
            word,
            fetch={"model": word, "revision": word},
            corpus={"sources": [source], "splits": {word: 1}},
            sft={"recipe": {"note": word}, "steps": 1, "stop_reason": word},
            compare=PASSED | {"policy": "rl", "exploit_rate": None} | said,
        )
        blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
        return [token for block in blocks for token in block.children or [block]]

    plain, tokens = parsed("WORD"), parsed(odd)
    assert [token.type for token in tokens] == [token.type for token in plain]
    shown = " ".join(odd.split()).replace("\x1b", r"\x1b").replace("\x07", r"\x07").replace("\x9b", r"\x9b")
    wanted = [token.content.replace("WORD", shown) for token in plain if token.type != "fence"]
    assert [token.content for token in tokens if token.type != "fence"] == wanted
