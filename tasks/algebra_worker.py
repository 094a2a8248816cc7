"""The process behind algebra.py. It is run as a script, and imports nothing of ours.

SymPy takes a second to import, so that is left until a formula is compared.
"""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

CPU_SECONDS = 2.0
DIGITS = 1000  # to which two irrational numbers must agree
MEMORY_BYTES = 4 * 2**30


def compare(gold: str, answer: str) -> bool:
    import sympy
    from latex2sympy2_extended.latex2sympy2 import (
        ConversionConfig,
        NormalizationConfig,
        latex2sympy,
    )
    from math_verify import verify

    def read(text: str) -> Any:
        # math-verify's own reader falls back on a text's last number, drops "2t"'s t as a unit, and
        # makes R into r.
        formula = latex2sympy(
            text,
            is_real="i" not in text.replace("\\pi", "").replace("\\in", "").replace("\\sin", ""),
            normalization_config=NormalizationConfig(
                malformed_operators=True, nits=True, boxed="none"
            ),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
        # It also rounds decimals to six places. As fractions they stay exact.
        with sympy.evaluate(False):
            return formula.xreplace({x: sympy.Rational(str(x)) for x in formula.atoms(sympy.Float)})

    # And it takes any difference below its precision for none, as between 2^300 and 2^300 - 1.
    a, b = read(gold), read(answer)
    if all(isinstance(x, sympy.Expr) and x.is_number and x.is_finite for x in (a, b)):
        difference = a.doit() - b.doit()  # whole numbers and fractions are exact from here on
        try:
            return bool(difference.evalf(15, maxn=DIGITS, strict=True) == 0)
        except sympy.PrecisionExhausted:  # all of those digits have cancelled
            return True
    return bool(verify(a, b, numeric_precision=300, timeout_seconds=None))


def serve() -> None:
    logging.disable()
    # Imports and first calls are not charged to an answer.
    compare(r"\frac{x}{2} + \sqrt{y}", r"(x + 1)^2")
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # unhandled, its signal ends the process
        verdict = False
        with suppress(Exception):  # what cannot be read is not right
            verdict = compare(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, flush=True)


if __name__ == "__main__":
    serve()
