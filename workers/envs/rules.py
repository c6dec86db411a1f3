"""The built-in parts of a reward, by name."""

from workers.envs import answers, gym, rewriting

RULES: dict[str, type[answers.Rule]] = {
    "exact": answers.Exact,
    "numeric": answers.Numeric,
    "regex": answers.Regex,
    "json": answers.JsonFields,
    "reasoning_gym": gym.ReasoningGym,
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
