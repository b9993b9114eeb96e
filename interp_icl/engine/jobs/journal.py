"""Keep the finished part of a sweep on disk, so that a stopped job can go on."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import check_result_size
from interp_icl.models.checkpoints import write_tensors
from interp_icl.results.storage import read_tensors

_LEAST_SECONDS = 1.0
_SLOWDOWN = 0.02  # the share of the time that saving may take


@dataclass
class _Journal:
    folder: Path
    used: set[Path] = field(default_factory=set)


_journal: ContextVar[_Journal | None] = ContextVar("journal", default=None)


@contextmanager
def resumable(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Keep the progress of every sweep inside the block in ``folder``, and go on from what it holds.

    Progress is used only for the same weights, prompts, edits and metric. A block that ends without an
    error deletes the files that it used, so save your results inside it. None keeps nothing.
    """
    journal = None if folder is None else _Journal(Path(folder).expanduser().absolute())
    token = _journal.set(journal)
    try:
        yield
    finally:
        _journal.reset(token)
    if journal is not None and journal.used:
        for path in journal.used:
            path.unlink(missing_ok=True)
        with suppress(OSError):  # it holds other files, or was never needed
            journal.folder.rmdir()


class Table:
    """Values [row, prompt, ...] that arrive in pieces. Given a ``key``, an open journal keeps them."""

    def __init__(self, rows: int, prompts: int, key: Callable[[], str] | None) -> None:
        check_result_size(rows * prompts)
        self.values, self.done = torch.empty(0), torch.zeros(rows, prompts, dtype=torch.bool)
        self._path: Path | None = None
        self._unsaved, self._started = False, time.monotonic()
        self._due = self._started + _LEAST_SECONDS
        if key is not None and (kept := cluster.from_first(lambda: self._open(key))):
            self.values, self.done = kept["values"], kept["done"]

    def _open(self, key: Callable[[], str]) -> dict[str, Tensor]:
        if (journal := _journal.get()) is None:
            return {}
        self._path = journal.folder / f"sweep-{key()}.safetensors"
        journal.used.add(self._path)
        return read_tensors(self._path) if self._path.exists() else {}

    def put(self, rows: Tensor, ids: Tensor, found: Tensor) -> None:
        if not self.values.numel():
            check_result_size(self.done.numel() * found[0, 0].numel())
            self.values = found.new_zeros(*self.done.shape, *found.shape[2:])
        self.values[rows[:, None], ids] = found
        self.done[rows[:, None], ids], self._unsaved = True, True
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        """Write what is new, unless the whole sweep has taken too little time to be worth it."""
        start = time.monotonic()
        if self._path is not None and self._unsaved and start - self._started >= _LEAST_SECONDS:
            self._unsaved = False
            write_tensors(self._path, {"values": self.values, "done": self.done})
            self._due = start + max(_LEAST_SECONDS, (time.monotonic() - start) / _SLOWDOWN)
