"""Starting several gloo ranks on this machine."""

import os
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).parents[1]


def launch(*command, count=2):
    launcher = f"-m torch.distributed.run --nproc-per-node {count}"
    launcher += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    return subprocess.Popen(
        [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def torchrun(*command, stop_at=None, fails=False, count=2):
    """What it printed. It is sent SIGTERM once a line starts with `stop_at`."""
    with launch(*command, count=count) as process:
        watchdog = threading.Timer(200, process.terminate)
        watchdog.start()
        printed = ""
        for line in process.stdout:
            printed += line
            if stop_at and line.startswith(stop_at):
                process.terminate()
        watchdog.cancel()
    assert bool(process.returncode) == bool(stop_at or fails), printed[-3000:]
    return printed
