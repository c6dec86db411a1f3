"""The built-in parts of a reward, by name."""

from functools import cache
from typing import Any

from workers.data.generators.gym import library
from workers.data.problem import Problem
from workers.envs import rewriting
from workers.envs.answers import ByAnswerKind, Exact, JsonFields, Numeric, Regex, Rule, marked_answers, visible
from workers.envs.env import Reward


class ReasoningGym(Rule):
    """Scores the tasks of the optional `reasoning-gym` package with their own verifiers."""

    def score(self, problem: Problem, reply: str) -> Reward:
        if "reasoning_gym" not in problem.info:  # a row of another source in the mix
            return ByAnswerKind().score(problem, reply)
        text = visible(reply)
        given = (marked_answers(text)[0] if "</answer>" in text and marked_answers(text) else text).strip()
        entry = {
            "question": problem.messages[-1]["content"],
            "answer": problem.answer,
            "metadata": problem.info["metadata"],
        }
        value = float(_verifier(problem.info["reasoning_gym"])(given, entry))
        return Reward(value, correct=value >= 1, valid=bool(given))


@cache
def _verifier(task: str) -> Any:
    return library().get_score_answer_fn(task)


RULES: dict[str, type[Rule]] = {
    "exact": Exact,
    "numeric": Numeric,
    "regex": Regex,
    "json": JsonFields,
    "reasoning_gym": ReasoningGym,
    "faithfulness": rewriting.Faithfulness,
    "clarity": rewriting.Clarity,
    "format": rewriting.Format,
    "length": rewriting.Length,
    "invented_detail": rewriting.InventedDetail,
    "repetition": rewriting.Repetition,
    "wrapper_phrase": rewriting.WrapperPhrase,
    "option_menu": rewriting.OptionMenu,
    "placeholder": rewriting.Placeholder,
    "rewrite_check": rewriting.RewriteCheck,
}
