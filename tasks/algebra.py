"""Are two LaTeX formulas equal? math-verify decides, in a process of its own that can be killed.

A time limit inside our own process would not do: Python cannot interrupt one huge multiplication.
The limit counts CPU time, so a busy machine gives the same verdicts as an idle one.
"""

import atexit
import json
import subprocess
import sys
from contextlib import suppress
from functools import cache, lru_cache

from machinery.errors import UserError
from tasks import algebra_worker


@cache
def worker() -> "subprocess.Popen[str]":
    # -P: a file of the user's cannot stand in for a module. Its own session: Ctrl-C is not meant
    # for it.
    process = subprocess.Popen(
        [sys.executable, "-P", algebra_worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(close, process)
    if not process.stdout or process.stdout.readline() != "ready\n":
        raise UserError("math-verify did not start. Run `pip install -r requirements.txt`.")
    return process


def close(process: "subprocess.Popen[str]") -> None:
    atexit.unregister(close)
    with suppress(OSError), process:
        process.kill()


@lru_cache(maxsize=4096)
def equivalent(gold: str, answer: str) -> bool:
    process, verdict = worker(), ""
    assert process.stdin and process.stdout
    try:
        with suppress(BrokenPipeError):
            print(json.dumps([gold, answer]), file=process.stdin, flush=True)
            verdict = process.stdout.readline()
    finally:
        # It ran out of time; or we were interrupted, and its verdict would go to the next question.
        if not verdict:
            close(process)
            worker.cache_clear()
    return verdict == "True\n"
