"""Compares formulas with math-verify. It is a script: a JSON line in, and a JSON line out.

sympy can spend hours inside one call into C, where neither a thread nor a Python signal handler can stop it. So a fork
does the work, the kernel ends it when its time is spent, and the next fork starts with the library already imported.
"""

import json
import logging
import math
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

_MOST_BYTES = 4 << 30
# Its list of units holds "t", "c" and "ab", which would make 2ab equal to 2.
_READING = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
)
# It reads a word or an ordering as a product, so that "east" equals "seat", and a time of day as a ratio.
_AS_TYPED = re.compile(r"[a-zA-Z]{4,}|[A-Z]{3}|[1-9]\d?:[0-5]\d")


def _parsed(formula: str) -> Any:
    # It reads a percent sign only outside the dollars.
    number, percent = re.subn(r" *\\?%\Z", "", formula)
    found = parse(f"$${number}$${'%' * percent}", [_READING], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found else None


def _compare(gold: str, given: str | None) -> str:
    if (wanted := _parsed(gold)) is None:
        return "bad_gold"
    if given is None or (got := _parsed(given)) is None:
        return "unreadable"
    bases = [re.findall(r"\d_\{?(\d+)", formula) for formula in (gold, given)]
    if all(bases) and bases[0] != bases[1]:  # It drops the base of 52_8.
        return "different"
    if gold.casefold() != given.casefold() and _AS_TYPED.fullmatch(gold) and _AS_TYPED.fullmatch(given):
        return "different"
    # Decimals are rounded to six places, which would make all small numbers equal.
    places = 6
    with suppress(TypeError, ValueError, OverflowError):
        places += max(0, -math.floor(math.log10(abs(float(wanted)))) - 1)
        # It also takes any tiny difference for none.
        if places > 12 and not math.isclose(float(wanted), float(got), rel_tol=1e-4):
            return "different"
    return "equal" if verify(wanted, got, float_rounding=places, timeout_seconds=0) else "different"


def _serve() -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    for line in sys.stdin:
        gold, given, seconds = json.loads(line)
        # Processor time, so that a busy machine changes no reward.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = _compare(gold, given)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, flush=True)


def main() -> None:
    logging.disable()  # It warns that its own time limit is off.
    # A stage that is told to stop still scores its last step. This ends when the stage closes its input.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _compare(r"\frac{x^2}{2} + \sqrt{2}", "(1, 2x]")  # The first call builds the parser, on no reply's time.
    while child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGPROF:
            return
        print("timeout", flush=True)
    _serve()


if __name__ == "__main__":
    main()
