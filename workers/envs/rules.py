"""The built-in parts of a reward, by name."""

from workers.envs.answers import Exact, JsonFields, Numeric, Regex, Rule

RULES: dict[str, type[Rule]] = {
    "exact": Exact,
    "numeric": Numeric,
    "regex": Regex,
    "json": JsonFields,
}
