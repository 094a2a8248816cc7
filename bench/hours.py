"""Does --hours end on time? Each trainer is run as a command, and timed from outside."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from sparring.run.command_line import Parser
from sparring.run.folder import read_run
from sparring.system.errors import one_line_errors


def stop_after(seconds: float, command: Sequence[str]) -> None:
    """As Ctrl-C would."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        time.sleep(seconds)
        process.send_signal(signal.SIGINT)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(f"{__doc__} Flags that are not listed here go to the trainers.")
    parser.add_argument("--hours", type=float, default=0.03, help="[0.03]")
    parser.add_argument("--trainer", choices=("marshal", "agon"), help="[both]")
    parser.add_argument("--stop", action="store_true", help="stop the run halfway, and resume it")
    args, flags = parser.parse_known_args(argv)
    trainers = [args.trainer] if args.trainer else ["marshal", "agon"]
    for trainer in trainers:
        with tempfile.TemporaryDirectory() as out:
            program = [sys.executable, "-m", f"train_{trainer}", "--out", out]
            command = [*program, "--preset", "lab", *flags, "--hours", str(args.hours)]
            start, seconds = time.monotonic(), 3600 * args.hours
            if args.stop:
                stop_after(seconds / 2, command)
                command = [*program, "--resume"]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            share = (time.monotonic() - start) / seconds
            steps = read_run(Path(out))["flags"]["steps"]
            print(f"{trainer}: {share:.1%} of the time, with {steps} steps", flush=True)


if __name__ == "__main__":
    with one_line_errors():
        main()
