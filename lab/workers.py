"""Jobs side by side, each in a process of its own, on the cores or the GPUs at hand."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparring.system import ranks
from sparring.system.errors import UserError, one_line_errors, stop_signals


class Job(NamedTuple):
    log: Path  # for all that it prints; its stem is the job's name
    work: Callable[[str], Any]  # it is given a device, and may return something


class Worker(NamedTuple):
    device: str
    threads: int


class Running(NamedTuple):
    job: Job
    process: BaseProcess
    lifeline: Connection  # closing it stops the job
    result: Connection


def workers_for(device: str, count: int, jobs: int) -> list[Worker]:
    """One for each job that goes on at once. A `count` of 0 stands for one a core, or a GPU."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = gpus if device == "cuda" and gpus else [device]
    count = min(count or (cores if device == "cpu" else len(devices)), jobs)
    return [Worker(devices[index % len(devices)], max(1, cores // count)) for index in range(count)]


def stop_when_cut(lifeline: Connection) -> None:
    """The parent closes its end to stop a job, and so does its death. A run then saves."""
    with suppress(EOFError, OSError):
        lifeline.recv()
    signal.raise_signal(signal.SIGTERM)


def perform(job: Job, worker: Worker, lifeline: Connection, result: Connection) -> None:
    """What a job's own process does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until it trains; its parent stops it by itself
    threading.Thread(target=stop_when_cut, args=[lifeline], daemon=True).start()
    with open(job.log, "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    torch.set_num_threads(min(worker.threads, torch.get_num_threads()))  # OMP_NUM_THREADS holds
    with one_line_errors():
        result.send(job.work(worker.device))


def launch(job: Job, worker: Worker) -> Running:
    """Importing torch takes as long as a lab run, so jobs are forked from a server that has it."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    # None of ours: the server looks in the current folder first, which may have a model.py too.
    if can_fork:
        context.set_forkserver_preload(["torch._dynamo", "transformers.models.auto.modeling_auto"])
    their_lifeline, lifeline = context.Pipe(duplex=False)
    result, their_result = context.Pipe(duplex=False)
    process = context.Process(target=perform, args=(job, worker, their_lifeline, their_result))
    process.start()
    return Running(job, process, lifeline, result)


def run_all(jobs: Sequence[Job], workers: Sequence[Worker], keeps_logs: bool = True) -> list[Any]:
    """What each job returned. One that fails does not stop the others, but is an error after.

    If the logs will not be kept, the jobs go unmentioned.
    """
    waiting, failed, results = list(jobs), [], {}
    running: dict[int, Running] = {}  # by worker
    fatal = [n for n in stop_signals() if signal.getsignal(n) is signal.SIG_DFL]
    for number in fatal:  # they are to act like Ctrl-C, so that the jobs are stopped too
        signal.signal(number, signal.default_int_handler)
    try:
        with ranks.progress("jobs", len(jobs), " jobs") as bar:
            while waiting or running:
                for index, worker in enumerate(workers):
                    if waiting and index not in running:
                        running[index] = launch(waiting.pop(0), worker)
                time.sleep(0.05)
                for index, (job, process, _, result) in list(running.items()):
                    status = process.exitcode
                    with suppress(EOFError, OSError):  # it has ended, with nothing more to send
                        if result.poll():
                            results[job.log] = result.recv()
                    if status is None:
                        continue
                    del running[index]
                    if status != 0:
                        failed.append(job)
                    done = len(jobs) - len(waiting) - len(running)
                    ending = "done" if status == 0 else f"failed: see {job.log}"
                    if keeps_logs:
                        ranks.say(f"{done}/{len(jobs)}  {job.log.stem} {ending}")
                    bar.update()
    except KeyboardInterrupt:
        ranks.say("Stopping. Run the same command again to go on.")
        raise
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        for each in running.values():
            each.lifeline.close()
        for each in running.values():
            each.process.join()
    if failed:
        last_words = failed[0].log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        cause = f"{len(failed)} of {len(jobs)} failed. The first said: " if keeps_logs else ""
        raise UserError(cause + (last_words.removeprefix("error: ") or "a job was killed."))
    return [results[job.log] for job in jobs]
