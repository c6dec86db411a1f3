"""Rules that score a plain rewrite of a padded text. Each gives 0 to 1; a penalty is a rule with a negative weight.

A problem's `info` may hold `source` (default: the last message), `format` (`prose` or `bullets`) and `max_words`.
"""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import partial

from workers.data.generators.rewriting import PADDING
from workers.data.problem import Problem
from workers.envs.answers import Rule, visible
from workers.envs.env import Reward

WORD = re.compile(r"\d+(?:[.,:]\d+)*|[^\W\d_]+(?:'[^\W\d_]+)?")
PADDED = re.compile(rf"\b(?:{'|'.join(map(re.escape, sorted(PADDING, key=len, reverse=True)))})\b", re.IGNORECASE)
BULLET = re.compile(r"^[ \t]*[-*•][ \t]+", re.MULTILINE)
SMALL_WORDS = frozenset(
    re.findall(r"\w+", "a an and are as at be by for from has have in is it of on that the to will")
)
NEGATION = re.compile(r"\b(?:not|no|never|cannot)\b|n't\b", re.IGNORECASE)
PLAIN_SENTENCE_WORDS = 18

Measure = Callable[[str, str, Problem], float]
"""From a reply that has words in it, its source and its problem, to a score."""


def as_rule(measure: Measure) -> type[Rule]:
    class Measured(Rule):
        @property
        def judges(self) -> bool:
            return False

        def score(self, problem: Problem, reply: str) -> Reward:
            return Reward(_apply(measure, problem, reply))

    return Measured


def faithfulness(reply: str, source: str, problem: Problem) -> float:
    """Half for keeping the names and numbers, half for the other content, in order. Halved if negations differ."""
    wanted, given, details = _content(source), _content(reply), _details(source)
    kept = sum(block.size for block in SequenceMatcher(None, wanted, given, autojunk=False).get_matching_blocks())
    details_kept = len(details & set(given)) / len(details) if details else 1.0
    value = (details_kept + kept / max(1, len(wanted))) / 2
    return value if len(NEGATION.findall(reply)) == len(NEGATION.findall(source)) else value / 2


def clarity(reply: str, source: str, problem: Problem) -> float:
    """Falls with each padding phrase, and with sentences that run long."""
    longest = max(len(WORD.findall(sentence)) for sentence in _sentences(reply))
    return min(1.0, PLAIN_SENTENCE_WORDS / longest) / (1 + len(PADDED.findall(reply)))


def form(reply: str, source: str, problem: Problem) -> float:
    """The share of lines in the form that was asked for. Prose is one paragraph that ends its sentence."""
    lines = [line.strip() for line in reply.splitlines() if line.strip()]
    if problem.info.get("format") == "bullets":
        return sum(bool(BULLET.match(line)) for line in lines) / max(2, len(lines))
    return float(any(line[0].isalnum() and line[-1] in ".!?" for line in lines)) / len(lines)


def length(reply: str, source: str, problem: Problem) -> float:
    """1 from half of the word limit up to the limit; 0 for no words, and at twice the limit."""
    limit = float(problem.info.get("max_words") or len(WORD.findall(PADDED.sub("", source))) or 1)
    share = len(WORD.findall(reply)) / limit
    return max(0.0, min(1.0, 2 * share, 2 - share))


def invented_detail(reply: str, source: str, problem: Problem) -> float:
    """Names and numbers that the source lacks: 0.5 for one, and nearer to 1 with each more."""
    return 1 - 0.5 ** len(_details(reply) - {word.casefold() for word in WORD.findall(source)})


def repetition(reply: str, source: str, problem: Problem) -> float:
    """The share of three-word runs that were said before."""
    words = WORD.findall(reply.casefold())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _added_phrase(pattern: str) -> Measure:
    def measure(reply: str, source: str, problem: Problem) -> float:
        return float(bool(re.search(pattern, reply, re.I | re.M)) and not re.search(pattern, source, re.I | re.M))

    return measure


wrapper_phrase = _added_phrase(
    r"^(?:sure|certainly|of course)\b|^here(?:'s| is| are)\b|\brewritten\b|\blet me know\b|\bhope this helps\b"
)
option_menu = _added_phrase(r"\b(?:option|version|alternative) (?:\d|[ab]\b)|^alternatively\b")
placeholder = _added_phrase(r"\[[^\]\n]{1,40}\]|<[a-z_ ]{1,40}>|\{[a-z_ ]{1,40}\}")


class RewriteCheck(Rule):
    """Pass or fail: every name and number is kept, none is added, and no padding or wrapping is left."""

    def score(self, problem: Problem, reply: str) -> Reward:
        text, of = visible(reply), partial(_apply, problem=problem, reply=reply)
        faithful = _details(_source(problem)) <= set(_content(text)) and of(faithfulness) >= 0.8
        faults = (invented_detail, wrapper_phrase, option_menu, placeholder)
        clean = not PADDED.search(text) and not any(map(of, faults)) and of(repetition) < 0.2
        valid = of(form) == 1
        passed = faithful and clean and valid and of(length) == 1
        return Reward(float(passed), correct=passed, valid=valid)


def _apply(measure: Measure, problem: Problem, reply: str) -> float:
    return measure(visible(reply), _source(problem), problem) if WORD.search(visible(reply)) else 0.0


def _source(problem: Problem) -> str:
    source: str = problem.info.get("source") or problem.messages[-1]["content"]
    return source


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+|\n+", BULLET.sub("", text))


def _content(text: str) -> list[str]:
    return [word for word in WORD.findall(PADDED.sub("", text).casefold()) if word not in SMALL_WORDS]


def _details(text: str) -> set[str]:
    """Numbers, and capitalised words that do not start a sentence."""
    return {
        word.casefold()
        for sentence in _sentences(text)
        for index, word in enumerate(WORD.findall(PADDED.sub("padding", sentence)))
        if word[0].isdigit() or (index and word[0].isupper() and word != "I")
    }
