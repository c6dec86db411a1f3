import itertools

from orchestrator.plan.resolution import Resolved

VALUES = [
    1,
    1.0,
    True,
    None,
    "text",
    "${other}",
    [1, 2],
    [True, 2],
    {"a": 1, "b": 2},
    {"b": 2, "a": 1},
    {"a": "${other}"},
]


def test_a_config_that_replaces_another_reads_as_if_it_were_the_first():
    def config(value):
        return {"other": 7, "section": {"value": value}, "reader": "${section.value}"}

    for before, after in itertools.product([*VALUES, "???"], VALUES):
        resolved = Resolved(config(before))
        resolved.update(config(after))
        assert repr(resolved.value("reader")) == repr(Resolved(config(after)).value("reader")), (before, after)
