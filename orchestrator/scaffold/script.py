"""A sweep for a script of the user's. None of its training is run."""

from pathlib import Path

from orchestrator.run.cluster.gpus import visible_gpus
from orchestrator.scaffold.hydra_script import draft_for_app
from orchestrator.scaffold.parser_script import draft_for_parser
from orchestrator.scaffold.source import Source

_GPU_LIBRARIES = {"torch", "jax", "tensorflow", "keras", "lightning", "pytorch_lightning", "transformers", "trl"}


def sweep_for_script(name: str, script: Path) -> tuple[str, list[str]]:
    """Its text, and sentences that say what was guessed."""
    source = Source(script)
    draft = draft_for_app(source) if source.hydra_function() else draft_for_parser(source)
    if visible_gpus(None):
        if libraries := sorted(_GPU_LIBRARIES & source.packages):
            draft.fields["resources"] = {"gpus": 1}, "or gpu_memory: 12GB, so that trials share a card"
            draft.notes.append(f"It imports {libraries[0]} and this machine has a GPU, so each trial gets one.")
        else:
            draft.notes.append("Its trials get no GPU. If they need one, add `resources: {gpus: 1}` to the stage.")
    if unset := draft.unset():
        example = " ".join(f"{key}=VALUE" for key in unset)
        draft.notes.append(f"The script requires {', '.join(unset)}. Replace each ???, or run +sweep={name} {example}")
    return draft.text(source), draft.notes
