"""Rules that score a plain rewrite of a padded text. Each gives 0 to 1; a penalty is a rule with a negative weight.

A problem's `info` may hold `source` (default: the last message), `format` (`prose` or `bullets`) and `max_words`.
"""

import re
from difflib import SequenceMatcher
from typing import ClassVar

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


class RewriteRule(Rule):
    @property
    def judges(self) -> bool:
        return False

    def score(self, problem: Problem, reply: str) -> Reward:
        source = problem.info.get("source") or problem.messages[-1]["content"]
        return Reward(self.measure(visible(reply), source, problem) if WORD.search(visible(reply)) else 0.0)

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        raise NotImplementedError


class Faithfulness(RewriteRule):
    """Half for keeping the names and numbers, half for the other content, in order. Halved if negations differ."""

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        wanted, given = _content(source), _content(reply)
        kept = sum(block.size for block in SequenceMatcher(None, wanted, given, autojunk=False).get_matching_blocks())
        value = (_share(_details(source), set(given)) + kept / max(1, len(wanted))) / 2
        return value if len(NEGATION.findall(reply)) == len(NEGATION.findall(source)) else value / 2


class Clarity(RewriteRule):
    """Falls with each padding phrase, and with sentences that run long."""

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        longest = max(len(WORD.findall(sentence)) for sentence in _sentences(reply))
        return min(1.0, PLAIN_SENTENCE_WORDS / longest) / (1 + len(PADDED.findall(reply)))


class Format(RewriteRule):
    """The share of lines in the form that was asked for. Prose is one paragraph that ends its sentence."""

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        lines = [line.strip() for line in reply.splitlines() if line.strip()]
        if problem.info.get("format") == "bullets":
            return sum(bool(BULLET.match(line)) for line in lines) / max(2, len(lines))
        return float(any(line[0].isalnum() and line[-1] in ".!?" for line in lines)) / len(lines)


class Length(RewriteRule):
    """1 from half of the word limit up to the limit; 0 for no words, and at twice the limit."""

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        limit = float(problem.info.get("max_words") or len(WORD.findall(PADDED.sub("", source))) or 1)
        share = len(WORD.findall(reply)) / limit
        return max(0.0, min(1.0, 2 * share, 2 - share))


class InventedDetail(RewriteRule):
    """Names and numbers that the source lacks: 0.5 for one, and nearer to 1 with each more."""

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        return 1 - 0.5 ** len(_details(reply) - {word.casefold() for word in WORD.findall(source)})


class Repetition(RewriteRule):
    """The share of three-word runs that were said before."""

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        words = WORD.findall(reply.casefold())
        runs = list(zip(words, words[1:], words[2:], strict=False))
        return 1 - len(set(runs)) / len(runs) if runs else 0.0


class _Phrase(RewriteRule):
    phrase: ClassVar[str]

    def measure(self, reply: str, source: str, problem: Problem) -> float:
        return float(
            bool(re.search(self.phrase, reply, re.I | re.M)) and not re.search(self.phrase, source, re.I | re.M)
        )


class WrapperPhrase(_Phrase):
    phrase = r"^(?:sure|certainly|of course)\b|^here(?:'s| is| are)\b|\brewritten\b|\blet me know\b|\bhope this helps\b"


class OptionMenu(_Phrase):
    phrase = r"\b(?:option|version|alternative) (?:\d|[ab]\b)|^alternatively\b"


class Placeholder(_Phrase):
    phrase = r"\[[^\]\n]{1,40}\]|<[a-z_ ]{1,40}>|\{[a-z_ ]{1,40}\}"


class RewriteCheck(Rule):
    """Pass or fail: every name and number is kept, none is added, and no padding or wrapping is left."""

    def score(self, problem: Problem, reply: str) -> Reward:
        def of(rule: RewriteRule) -> float:
            return rule.score(problem, reply).value or 0.0

        source, text = problem.info.get("source") or problem.messages[-1]["content"], visible(reply)
        faithful = _details(source) <= set(_content(text)) and of(Faithfulness()) >= 0.8
        faults = (InventedDetail(), WrapperPhrase(), OptionMenu(), Placeholder())
        clean = not PADDED.search(text) and not any(map(of, faults)) and of(Repetition()) < 0.2
        valid = of(Format()) == 1
        passed = faithful and clean and valid and of(Length()) == 1
        return Reward(float(passed), correct=passed, valid=valid)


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


def _share(wanted: set[str], given: set[str]) -> float:
    return len(wanted & given) / len(wanted) if wanted else 1.0
