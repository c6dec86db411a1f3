"""Drafts a sweep for a script that reads its flags with argparse, HfArgumentParser or TrlParser."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.scaffold.draft import UNSET, Draft, Written, goal_of, knob_among, metric_among
from orchestrator.scaffold.source import Source, literal

_HF_PARSERS = "HfArgumentParser|TrlParser"
_OUTPUT_FOLDER = re.compile(r"(out(put)?|save|run|results?|work|exp)_?(dir|folder)|out|output")
_RESULT_FILE = re.compile(r"(?!config|args|.*_(config|args))[\w-]*(result|metric|score|eval|summary)[\w-]*\.json")
_OUR_NAMES = ("sweep", "stages", "services", "cluster", "root", "trial", "defaults", "hydra", "device")
_TRAINER_RATE = 5e-5
_TRL_RATES = {"SFTConfig": 2e-5, "RewardConfig": 1e-4} | {f"{n}Config": 1e-6 for n in ("DPO", "GRPO", "KTO", "RLOO")}
_TRL_NEEDS = {"trl.ModelConfig": "model_name_or_path", "trl.ScriptArguments": "dataset_name"}


@dataclass(frozen=True)
class _Flag:
    spelling: str
    """Without dashes if it is positional."""
    default: Any = None
    is_required: bool = False
    help: str = ""

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", self.spelling.lstrip("-"))


def draft_for_parser(source: Source) -> Draft:
    is_hf = bool(source.calls(_HF_PARSERS))
    flags = {flag.name: flag for flag in (*_dataclass_flags(source), *_argparse_flags(source))}
    if not flags and not is_hf:
        raise UsageError(
            f"{source.path} has no @hydra.main function, argparse flags or HfArgumentParser, so its settings cannot be "
            "told. Name the file that has them, or leave the file out for an example to edit."
        )
    draft = Draft(fields={"arg_format": ("hf", "flags as HfArgumentParser wants them")} if is_hf else {})
    knob = knob_among({name: flag.default for name, flag in flags.items()})
    output = next((name for name in flags if _OUTPUT_FOLDER.fullmatch(name) and not _is_file(flags[name])), None)
    for name, flag in flags.items():
        setting = f"script_{name}" if name in _OUR_NAMES else name
        if name == output:
            value, comment = Written("${out:}"), "each trial's own folder"
        elif name == knob or flag.is_required:
            draft.settings[setting] = flag.default if name == knob else UNSET, flag.help[:70]
            value, comment = Written(f"${{{setting}}}"), ""
        else:
            continue
        if name == knob:
            draft.vary(setting, flag.default)
        if not flag.spelling.startswith("-"):
            draft.words.append(value)
        else:
            is_usual = is_hf or flag.spelling == f"--{name.replace('_', '-')}"
            draft.args[name if is_usual else flag.spelling] = value, comment
    if not is_hf and (spelled := [f.spelling for f in flags.values() if re.match(r"--\w*_", f.spelling)]):
        example = next((spelling for spelling in spelled if spelling not in draft.args), spelled[0])
        draft.args_comment = f"write {example} with its dashes, or its underscores become hyphens"
        draft.notes.append(f"To pass more flags in args, {draft.args_comment}.")
    if not knob:
        draft.notes.append("No flag is an obvious one to try, so it has one trial. Add axes under sweep.params.")
    if not output:
        draft.notes.append("No flag names an output folder, so trials may overwrite each other's files. Pass ${out:}.")
    _choose_metric(draft, source, has_folder=bool(output))
    return draft


def _is_file(flag: _Flag) -> bool:
    return isinstance(flag.default, str) and bool(PurePath(flag.default).suffix)


def _choose_metric(draft: Draft, source: Source, *, has_folder: bool) -> None:
    files = [name for text in source.texts() if _RESULT_FILE.fullmatch(name := text.rpartition("/")[2])]
    dumped = [source.keys_of(call.args[0]) for call in source.calls("dumps?") if call.args]
    keys = [key for own in dumped if "step" not in own for key in own]  # Those with a step are a curve's rows.
    if has_folder and files and (key := metric_among(keys)):
        file = "result.json" if "result.json" in files else files[0]
        if file != "result.json":
            draft.fields["result"] = Written(f"${{out:}}/{file}"), ""
        draft.rank_by(f"{source.stage}.{key}", f"the {key} in its {file}", goal_of(key))
    elif has_folder and source.calls(r"\w*Trainer"):
        key = "reward" if source.calls("(GRPO|RLOO)Trainer") else "loss"
        draft.rank_by(f"{source.stage}.{key}", f"the last training {key} in its trainer_state.json", goal_of(key))
        draft.notes.append(f"If it evaluates, as with eval_strategy: epoch, rank by {source.stage}.eval_{key} instead.")
        if "arg_format" in draft.fields:
            draft.args["logging_steps"] = 1, "Trainer's own 500 may log nothing in a short run"
    else:
        draft.notes.append(
            "It was not seen to write a result, so the trials are not ranked. Let it write result.json in ${out:}, "
            f"and add `metric: {source.stage}.KEY` and `goal: min` under `sweep`."
        )


def _argparse_flags(source: Source) -> Iterator[_Flag]:
    for call in source.calls("add_argument"):
        given = {keyword.arg: literal(keyword.value) for keyword in call.keywords}
        if spellings := [text for text in map(literal, call.args) if isinstance(text, str)]:
            spelling = next((text for text in spellings if text.startswith("--")), spellings[0])
            is_positional = not spelling.startswith("-") and given.get("nargs") not in ("?", "*")
            if is_positional or spelling.startswith("-"):
                is_required = is_positional or given.get("required") is True
                yield _Flag(spelling, given.get("default"), is_required, str(given.get("help") or ""))


def _dataclass_flags(source: Source) -> Iterator[_Flag]:
    classes = {node.name: node for node in source.nodes if isinstance(node, ast.ClassDef)}

    def flags_of(name: str) -> Iterator[_Flag]:
        origin = source.imported.get(name, name)
        library, own = origin.partition(".")[0], origin.rpartition(".")[2]
        if name in classes:
            for base in (base for base in map(ast.unparse, classes.pop(name).bases) if base != name):
                yield from flags_of(base)
            yield from map(_field_flag, (node for node in bodies[name] if isinstance(node, ast.AnnAssign)))
        elif needed := _TRL_NEEDS.get(f"{library}.{own}"):
            yield _Flag(f"--{needed}", is_required=True)
        elif own.endswith("TrainingArguments") or (
            library == "trl" and re.fullmatch(r"(?!Model)\w+(?<!Mixture)Config", own)
        ):
            yield from (_Flag("--learning_rate", _TRL_RATES.get(own, _TRAINER_RATE)), _Flag("--output_dir"))

    bodies = {name: node.body for name, node in classes.items()}
    for call in source.calls(_HF_PARSERS):
        for given in [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "dataclass_types")]:
            listed = next(source.assigned(given), given)
            for kind in listed.elts if isinstance(listed, ast.Tuple | ast.List) else [listed]:
                yield from flags_of(ast.unparse(kind))


def _field_flag(node: ast.AnnAssign) -> _Flag:
    spelling = f"--{ast.unparse(node.target)}"
    if not (isinstance(node.value, ast.Call) and ast.unparse(node.value.func).endswith(("field", "HfArg"))):
        return _Flag(spelling, literal(node.value), node.value is None and ast.unparse(node.annotation) != "bool")
    given = {keyword.arg: literal(keyword.value) for keyword in node.value.keywords}
    help_text = (given.get("metadata") or given).get("help") or ""
    return _Flag(
        spelling, given.get("default"), given.keys().isdisjoint({"default", "default_factory"}), str(help_text)
    )
