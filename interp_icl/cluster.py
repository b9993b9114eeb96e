"""Work shared among the processes that ``torchrun`` or ``accelerate launch`` started.

All of them run the same program. With one process, nothing here communicates.
"""

import atexit
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Job = TypeVar("Job")
Found = TypeVar("Found")

_PATIENCE = timedelta(days=1)  # for a slow batch; a process that dies closes its connections at once
_PASSED_ON = (FileExistsError, FileNotFoundError, OSError, ValueError)
_alone: ContextVar[bool] = ContextVar("alone", default=False)


def launched() -> tuple[int, int]:
    """This process's number, and how many were started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def size() -> int:
    """How many processes share the present work."""
    return 1 if _alone.get() else launched()[1]


def rank() -> int:
    """This one's place among them. Number 0 writes and prints."""
    return 0 if _alone.get() else launched()[0]


def own_device(device: torch.device) -> torch.device:
    """Under a launcher, ``cuda`` is this process's own GPU."""
    if device.type != "cuda" or device.index is not None or "LOCAL_RANK" not in os.environ:
        return device
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count()))


@contextmanager
def alone() -> Iterator[None]:
    """Under a launcher, let this process work and write by itself, as for a seed of its own."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@functools.cache
def group() -> Any:
    """The connection for CPU tensors and small objects. The first call waits for all processes."""
    if not dist.is_initialized():
        from accelerate import PartialState

        atexit.register(PartialState(cpu=not torch.cuda.is_available()).destroy_process_group)
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


@contextmanager
def communicating() -> Iterator[None]:
    """Name the cause when a connection breaks."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise ConnectionError(f"Another process of this job stopped. ({str(error)[:200]})") from error


def total(numbers: list[float]) -> list[float]:
    """The sums over all processes."""
    if size() == 1:
        return numbers
    sums, connection = torch.tensor(numbers, dtype=torch.float64), group()
    with communicating():
        dist.all_reduce(sums, group=connection)
    return sums.tolist()


def from_each(work: Callable[[], Found]) -> list[Found]:
    """What ``work`` gives in each process, working alone. An error in one is raised in all."""
    if size() == 1:
        return [work()]
    outcomes: list[Any] = [None] * size()
    connection, failure = group(), None
    try:
        with alone():
            outcome: tuple[Any, Any] = None, work()
    except Exception as error:
        failure = error
        outcome = next((kind for kind in _PASSED_ON if isinstance(error, kind)), RuntimeError), str(error)
    try:
        with communicating():
            dist.all_gather_object(outcomes, outcome, connection)
    finally:
        if failure is not None:
            raise failure
    for number, (kind, found) in enumerate(outcomes):
        if kind is not None:
            raise kind(f"In process {number}: {found}")
    return [found for _, found in outcomes]


def from_first(work: Callable[[], Found]) -> Found:
    """Run ``work`` in process 0 only. All wait for it, and get its result or its error."""
    first = rank() == 0
    found: Any = from_each(lambda: work() if first else None)
    return found[0]


def wait() -> None:
    """Until all processes have come this far."""
    from_each(lambda: None)


def require_same(key: Callable[[], str]) -> None:
    """Refuse to mix the results of processes that were given different work."""
    if size() > 1 and len(set(from_each(key))) > 1:
        raise ValueError(
            "The processes of this job were given different models, prompts or settings. To share work, "
            "make the same calls in all of them. For work of a process's own, use 'with icl.alone():'."
        )


def spread(jobs: Iterable[Job], work: Callable[[Job], Found]) -> Iterator[tuple[Job, Found]]:
    """Do the jobs in rounds, one in each process. Every process gets every result, in order."""
    waiting, place = iter(jobs), rank()
    while current := list(islice(waiting, size())):
        found: Any = from_each(lambda: work(current[place]) if place < len(current) else None)
        yield from zip(current, found, strict=False)
