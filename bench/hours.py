"""Does --hours end on time? Each trainer is run as a command, and timed from outside."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from sparring.run.command_line import Parser
from sparring.run.folder import read_run
from sparring.system.errors import one_line_errors


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(f"{__doc__} Flags that are not listed here go to the trainers.")
    parser.add_argument("--hours", type=float, default=0.02, help="[0.02]")
    parser.add_argument("--trainer", choices=("marshal", "agon"), help="[both]")
    args, flags = parser.parse_known_args(argv)
    for trainer in [args.trainer] if args.trainer else ["marshal", "agon"]:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", f"train_{trainer}", "--preset", "lab", *flags]
            start, command = time.monotonic(), [*command, "--hours", str(args.hours), "--out", out]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            share = (time.monotonic() - start) / (3600 * args.hours)
            plans = [entry["steps"] for entry in read_run(Path(out))["history"]]
            print(
                f"{trainer}: {share:.0%} of the time, with these numbers of steps in turn: {plans}"
            )


if __name__ == "__main__":
    with one_line_errors():
        main()
