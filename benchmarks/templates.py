"""Runs the chat templates that TRL ships through the renderer, and compares with `apply_chat_template`.

The models' tokenizers are not in TRL, so each template gets a small byte-level and a small SentencePiece-style one,
whose added tokens are the tags that it writes.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from workers.chat.renderer import Renderer
from workers.data.problem import Message
from workers.stage.errors import StageError

MUST_WORK = re.compile(r"qwen2_5|qwen3|llama3|gemma|phi|deepseek|glm|gptoss")
OUTCOMES = {
    "same": "the whole chat's tokens",
    "prompt wins": "the template writes the prompt otherwise than the finished chat, and the reply follows the prompt",
    "said": "something is changed or left out, with a note",
    "refused": "a clear error",
    "wrong": "anything else",
}
_TAG = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]|</?(?:think|tool_call|assistant|s)>"  # noqa: RUF001
)
_PARAMETERS = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_FUNCTION = {"name": "forecast", "description": "Tells the weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": _FUNCTION | {"parameters": {"type": "object", "properties": _PARAMETERS}}}]


def _say(role: str, content: str, **rest: Any) -> Message:
    return {"role": role, "content": content, **rest}


def _call(city: str, days: int) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "forecast", "arguments": {"city": city, "days": days}}}


_RAIN, _ASK = _say("assistant", "Rain later."), _say("user", "Weather tomorrow?", tools=TOOLS)
_OPENING = [_say("user", "Capital of Peru?"), _say("assistant", "Lima it is.")]
CHATS = {
    "plain": _OPENING,
    "two turns": [*_OPENING, _say("user", "And of Chad?"), _say("assistant", "That is N'Djamena.")],
    "system": [_say("system", "Answer briefly."), *_OPENING],
    "reasoning": [_OPENING[0], _OPENING[1] | {"reasoning_content": "Coastal, not Cusco."}],
    "tool": [_ASK, _say("assistant", "", tool_calls=[_call("São Paulo", 1)]), _say("tool", "wet"), _RAIN],
    "two calls": [_ASK, _say("assistant", "", tool_calls=[_call("Quito", 1), _call("1984", 2)])],
}


def tokenizer_for(template: str, sentencepiece: bool) -> Any:
    """Its merges join line ends and spaces to their neighbours, so text that is encoded apart gets other tokens."""
    backend = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = list({*template, *json.dumps(CHATS, ensure_ascii=False), *map(chr, range(9, 127))})
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [message["content"] for chat in CHATS.values() for message in chat] + ["\n\n"]
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    wrapper: Any = PreTrainedTokenizerFast
    tokenizer = wrapper(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template)
    written = [text for chat in CHATS.values() for text in whole_chats(tokenizer, chat, as_prompt=False)]
    tokenizer.add_tokens(sorted(set(_TAG.findall(" ".join([template, *written])))), special_tokens=True)
    return tokenizer


def whole_chats(tokenizer: Any, chat: list[Message], as_prompt: bool) -> list[str]:
    """What `apply_chat_template` gives for each of the ways in which templates want a chat to be written."""
    tools, texts = next((m["tools"] for m in chat if "tools" in m), None), []
    for form in ("plain", "thinking", "arguments as text", "no content", "parts"):
        messages = [_in_form(message, form) for message in chat]
        with contextlib.suppress(Exception):
            texts.append(
                tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=as_prompt,
                    strftime_now=datetime(2024, 7, 26).strftime,
                )
            )
    return texts


def _in_form(message: Message, form: str) -> Message:
    message = {name: value for name, value in message.items() if name != "tools"}
    if message["role"] == "tool":
        message["name"] = "forecast"
    if form == "thinking" and "reasoning_content" in message:
        message["thinking"] = message.pop("reasoning_content")
    if form in ("arguments as text", "no content") and "tool_calls" in message:
        functions = [call["function"] for call in message["tool_calls"]]
        as_text = [each | {"arguments": json.dumps(each["arguments"], ensure_ascii=False)} for each in functions]
        message["tool_calls"] = [{"type": "function", "function": function} for function in as_text]
        message["content"] = None if form == "no content" else message["content"]
    return message | ({"content": [{"type": "text", "text": message["content"]}]} if form == "parts" else {})


def judge(tokenizer: Any, chat: list[Message]) -> tuple[str, str]:
    """An outcome, and its reason."""
    replies = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    try:
        renderer = Renderer(tokenizer)
        samples = renderer.supervised_samples(chat[: replies[0]], chat[replies[0] :])
    except StageError as error:
        return "refused", str(error)
    trained = [token for sample in samples for token in (sample.tokens[at] for at in sample.targets)]
    alone = [renderer.supervised_samples(chat[:at], [chat[at]])[0] for at in replies]
    if trained != [token for sample in alone for token in sample.tokens[sample.targets[0] :]]:
        return "wrong", "the chat trains other tokens than its replies do one by one"
    outcome = "same"
    for at, sample in zip(replies, alone, strict=True):
        if fault := next(_faults(renderer, chat, at, sample.tokens, sample.targets[0]), None):
            return "wrong", fault
        if not _is_whole_chat(tokenizer, chat[: at + 1], sample.tokens):
            outcome = "prompt wins"
            prompts, text = whole_chats(tokenizer, chat[:at], as_prompt=True), tokenizer.decode(sample.tokens)
            finished = whole_chats(tokenizer, chat[: at + 1], as_prompt=False)
            lost = [text for text in finished if chat[at].get("reasoning_content", "") not in text] == finished
            agrees = not lost and all(any(map(text.startswith, prompts)) for text in finished)
            if not renderer.notes and (agrees or not any(text.startswith(prompt.lstrip(" ")) for prompt in prompts)):
                return "wrong", f"neither the whole chat nor its prompt: {text[-200:]!r}"
    return ("said", "; ".join(renderer.notes)) if renderer.notes else (outcome, "")


def _is_whole_chat(tokenizer: Any, chat: list[Message], tokens: list[int]) -> bool:
    """The end token may be the next turn's first, which a finished chat lacks."""
    encoded = [tokenizer.encode(text, add_special_tokens=False) for text in whole_chats(tokenizer, chat, False)]
    return any(tokens in (whole[: len(tokens)], [*whole, tokens[-1]]) for whole in encoded)


def _faults(renderer: Renderer, chat: list[Message], at: int, tokens: list[int], start: int) -> Iterator[str]:
    decode, reply, notes = renderer.tokenizer.decode, chat[at], " ".join(renderer.notes)
    context, trained = decode(tokens[:start]), decode(tokens[start:])
    for message in chat[:at]:
        if message["content"] not in context or (message["content"] and message["content"] in trained):
            yield f"a {message['role']} message is not context alone"
        if "tools" in message and "Tells the weather" not in context and "tools" not in notes:
            yield "the tools are not shown"
    if [token in renderer.stop_ids for token in tokens[start:]] != [False] * (len(tokens) - start - 1) + [True]:
        yield f"it does not end with one end token: {trained!r}"
    if decode(tokens).rpartition(chat[at - 1]["content"])[2].count("<think>") > 1:
        yield f"two thinking tags: {trained!r}"

    prompt = renderer.prompt(chat[:at])
    sampled = (
        renderer.tokenizer.encode(decode(tokens)[len(decode(prompt)) :]) if tokens[: len(prompt)] != prompt else None
    )
    read = renderer.reply(sampled or tokens[start:], prompt, chat[:at])
    wanted = {name: value for name, value in reply.items() if name != "reasoning_content" or "not trained" not in notes}
    if read | {"content": read["content"].strip()} != wanted:
        yield f"{trained!r} is read back as {read}"

    if at + 2 < len(chat) and not sampled:
        joined = tokens[:-1] + renderer.bridge([*chat[:at], read], tokens[start:], [chat[at + 1]])
        following = renderer.prompt(chat[: at + 2])
        # A rollout keeps the thinking that a template drops from earlier turns, so compare from the reply's text on.
        last = reply["content"] or "days"
        if decode(joined).rpartition(last)[2] != decode(following).rpartition(last)[2]:
            yield f"a rollout goes on with {decode(joined)[-120:]!r}, the template with {decode(following)[-120:]!r}"
        elif decode(joined) == decode(following) and joined != following:
            yield "a rollout has the template's text in other tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the templates' names")
    parser.add_argument("--verbose", action="store_true", help="give the reason for each note and refusal")
    arguments = parser.parse_args()
    if not (spec := importlib.util.find_spec("trl")) or not spec.origin:
        sys.exit("This check reads TRL's templates. Install it: pip install --no-deps trl==1.20.0")
    paths = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja"))
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    failed = False
    for path in (paths := [path for path in paths if re.search(arguments.only, path.stem)]):
        template = path.read_text(encoding="utf-8")
        # SentencePiece would decode the tags of DeepSeek, whose tokenizers are byte-level, with spaces in them.
        tokenizers = [tokenizer_for(template, kind) for kind in (False, True) if not kind or "▁" not in template]
        for name, chat in CHATS.items():
            with contextlib.redirect_stdout(io.StringIO()):
                judged = [judge(tokenizer, chat) for tokenizer in tokenizers]
            outcome, reason = max(judged, key=lambda each: list(OUTCOMES).index(each[0]))
            counts[name][outcome] += 1
            # Some of these families have no way to write a call.
            bad = outcome == "wrong" or (outcome == "refused" and MUST_WORK.match(path.stem) and "tools" not in chat[0])
            failed |= bool(bad)
            if bad or (reason and arguments.verbose):
                print(f"{path.stem}, {name}: {outcome}: {reason}")
    print(f"\n| {len(paths)} templates | {' | '.join(OUTCOMES)} |\n{'| --- ' * (len(OUTCOMES) + 1)}|")
    for name, own in counts.items():
        print(f"| {name} | {' | '.join(str(own[outcome]) for outcome in OUTCOMES)} |")
    print("", *(f"{outcome}: {meaning}" for outcome, meaning in OUTCOMES.items()), sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
