"""Several processes under torchrun. Without torchrun there is one rank, and all this does nothing.

Each rank plays its share of a step's games or problems; then all ranks get all Turns, which are
only lists of numbers. So every baseline and loss weight is global without a line of code to make it
so. Each rank then runs its share of the micro-batches, and the gradients are summed. Rank 0 writes.
"""

import atexit
import os
import secrets
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from sparring.system import errors
from sparring.system.hardware import pick_device

Item = TypeVar("Item")
Result = TypeVar("Result")
TIMEOUT = timedelta(hours=6)  # the default is shorter than one rank may wait for another's rollouts
output_lost = threading.Event()  # a run that sees this saves and stops


def join(device_name: str) -> torch.device:
    """This rank's device. The first call meets the other ranks."""
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # An optimiser would import this later. It would then keep the group and its threads alive
        # past `leave`, and they can abort the process as Python shuts down.
        import_module("torch.distributed.nn")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=TIMEOUT)
        atexit.register(leave)
    return device


def leave() -> None:
    """Parting waits for the other ranks. After a failure they wait for us, so we go at once."""
    crashed = hasattr(sys, "last_value")  # Python sets it when it prints a traceback
    if status := errors.exit_status or int(crashed):
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # torchrun sees this, and stops the others
    dist.destroy_process_group()


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def shard(items: Sequence[Item]) -> Sequence[Item]:
    return items[rank() :: count()] if count() > 1 else items


def owners(sizes: Sequence[int]) -> list[int]:
    """A rank for each of these sizes. From the largest down, it is the rank that has least."""
    loads, found = [0] * count(), [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        found[index] = loads.index(min(loads))
        loads[found[index]] += sizes[index]
    return found


def interruptibly(collective: Callable[[], object]) -> None:
    """Python hears no signal while it waits inside torch. So another thread does that waiting."""
    outcome = Future[object]()

    def wait() -> None:
        try:
            outcome.set_result(collective())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=wait, daemon=True).start()
    outcome.result()


def all_gather(value: Item) -> list[Item]:
    """Every rank's value, on every rank."""
    values = [value] * count()
    if count() > 1:
        interruptibly(partial(dist.all_gather_object, values, value))
    return values


def meet() -> None:
    """Wait until every rank is here. Unlike torch's barrier, this wait hears a signal."""
    all_gather(None)


def split_work(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """`work(items)`, one result for each item, with each rank doing its share."""
    shares = all_gather(work(shard(items)))
    return [shares[index % count()][index // count()] for index in range(len(items))]


def all_reduce(tensor: Tensor) -> None:
    if count() == 1:
        return
    if tensor.is_cpu:
        interruptibly(partial(dist.all_reduce, tensor))
        return
    # A GPU cannot be called away from a sum, so the ranks meet first, where a signal is heard.
    meet()  # the long wait, for the slowest
    meet()  # one that stopped while it waited never comes to this
    dist.all_reduce(tensor)


def new_key() -> str:
    """The same on every rank. torchrun's store can outlast a restart, so no key may come twice."""
    return all_gather(secrets.token_hex())[0]


def first_word(key: str, word: str) -> str:
    """What the first rank to use this key said. It waits for no other rank."""
    if count() > 1:
        with suppress(RuntimeError):  # the store has gone with its machine
            return store().compare_set(key, "", word).decode()
    return word


def word_so_far(key: str) -> str:
    """The same, without saying anything. It is empty if no rank has."""
    return store().get(key).decode() if store().check([key]) else ""


def spare_group() -> Any:
    """For work after a stop, which can leave an exchange half done in the usual group."""
    return dist.new_group(timeout=TIMEOUT, backend="gloo")


def store() -> Any:
    return cast(Any, dist.group.WORLD).get_group_store()


def say(text: str) -> None:
    """Print on rank 0. If nobody is reading any more, that must not break off an update."""
    if rank() == 0:
        try:
            tqdm.write(text)
            sys.stdout.flush()
        except OSError:  # a closed pipe or terminal
            output_lost.set()
            sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 (it stays open)


@cache
def say_once(text: str) -> None:
    say(text)


def progress(
    what: str, total: int | None = None, unit: str = " tokens", **options: Any
) -> "tqdm[Any]":
    """A bar on rank 0's terminal, which leaves no trace there or in a log file."""
    disable = True if rank() else None  # with None, tqdm asks whether this is a terminal
    return tqdm(desc=what, total=total, unit=unit, leave=False, disable=disable, **options)
