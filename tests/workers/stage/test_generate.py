from typing import Annotated

import pytest
import yaml

from tests.orchestrator.harness import REPOSITORY
from workers import evaluate, sft
from workers.stage.generate import generated_files
from workers.stage.settings import ADDED, UNKEYED


def config_of(stage):
    return yaml.safe_load(generated_files(REPOSITORY)[REPOSITORY / "conf" / "stage" / f"{stage}.yaml"])


def give(monkeypatch, command, settings):
    settings.__module__ = command.__name__
    monkeypatch.setattr(command, "Settings", settings)


def test_the_generated_files_are_current():
    files = generated_files(REPOSITORY)
    assert [path.name for path, text in files.items() if path.read_text() != text] == [], "run `make generate`"
    assert set((REPOSITORY / "conf" / "stage").iterdir()) <= set(files)


def test_a_new_setting_needs_only_its_class_and_changes_nothing_until_it_is_set(monkeypatch):
    released = sft.Settings

    class Settings(released):
        lora_dropout: Annotated[float, ADDED] = 0.1
        """Dropout before the adapter."""
        log_steps: Annotated[int, UNKEYED] = 5
        """Steps between lines of the log."""

    give(monkeypatch, sft, Settings)
    config = config_of("sft")
    assert (config["sft"]["lora_dropout"], config["sft"]["log_steps"]) == (None, 5)
    assert {"lora_dropout", "log_steps"}.intersection(config["stages"]["sft"]["unkeyed"]) == {"log_steps"}
    page = generated_files(REPOSITORY)[REPOSITORY / "docs" / "reference" / "settings.md"]
    assert "| `sft.lora_dropout` | number | `null` | yes | Dropout before the adapter. Unset, 0.1. |" in page

    folders = {"model": "m", "corpus": "c", "output_dir": "o"}
    before = released(**folders).keyed_values()
    assert Settings(**folders, log_steps=1).keyed_values() == before
    assert Settings(**folders, lora_dropout=0.2).keyed_values() == before | {"lora_dropout": 0.2}


def test_a_setting_without_help_or_without_a_default_is_named(monkeypatch):
    class Bare(evaluate.Settings):
        top_p: float = 1.0

    class Required(evaluate.Settings):
        top_p: float
        """The nucleus."""

    for settings, complaint in ((Bare, "has no help"), (Required, "has no default")):
        give(monkeypatch, evaluate, settings)
        with pytest.raises(SystemExit, match=rf"evaluate\.top_p {complaint}"):
            generated_files(REPOSITORY)
