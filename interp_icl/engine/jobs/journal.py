"""Keep the finished part of a sweep on disk, so that a stopped job can go on."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl import cluster
from interp_icl.checks import check_result_size
from interp_icl.engine.sites import Place
from interp_icl.models.checkpoints import write_tensors
from interp_icl.prompts.core import digest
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
        self.values = torch.empty(0)
        self.done = torch.zeros(rows, prompts, dtype=torch.bool)
        self._journal = _journal.get()
        self._path: Path | None = None
        self._unsaved = False
        self._started = time.monotonic()
        self._due = self._started + _LEAST_SECONDS
        self._read_files: list[Path] = []
        if key is not None:
            stored, self._read_files = cluster.from_first(lambda: self._open(key))
            self.values, self.done = stored.get("values", self.values), stored.get("done", self.done)

    def _open(self, key: Callable[[], str]) -> tuple[dict[str, Tensor], list[Path]]:
        if self._journal is None:
            return {}, []
        self._path = self._journal.folder / f"sweep-{key()}.safetensors"
        read_files = sorted(self._path.parent.glob(f"{self._path.stem}-*.safetensors"))
        self._journal.used |= {self._path, *read_files}
        return read_tensors(self._path) if self._path.exists() else {}, read_files

    def earlier_reads(self) -> Iterator[tuple[Tensor, dict[Place, Tensor]]]:
        """The prompts and the activations of each piece that an earlier run kept."""
        for path in self._read_files:
            stored = cluster.from_first(partial(read_tensors, path))
            ids = stored.pop("ids")
            yield ids, {(name.split()[0], int(name.split()[1])): rows for name, rows in stored.items()}

    def keep_read(self, ids: Tensor, read: dict[Place, Tensor]) -> None:
        if self._journal is not None and self._path is not None:
            path = self._path.with_stem(f"{self._path.stem}-{digest(ids)}")
            self._journal.used.add(path)
            write_tensors(
                path, {"ids": ids} | {f"{site} {layer}": rows for (site, layer), rows in read.items()}
            )

    def put(self, rows: Tensor, ids: Tensor, values: Tensor) -> None:
        if not self.values.numel():
            check_result_size(self.done.numel() * values[0, 0].numel())
            self.values = values.new_zeros(*self.done.shape, *values.shape[2:])
        if values.shape[2:] != self.values.shape[2:]:  # a metric gives some prompts more numbers than others
            count = max(values.shape[2], self.values.shape[2])
            check_result_size(self.done.numel() * count)
            self.values, values = _padded(self.values, count), _padded(values, count)
        self.values[rows[:, None], ids] = values
        self.done[rows[:, None], ids] = True
        self._unsaved = True
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        """Write what is new, unless the whole sweep has taken too little time to be worth it."""
        start = time.monotonic()
        if self._path is not None and self._unsaved and start - self._started >= _LEAST_SECONDS:
            self._unsaved = False
            write_tensors(self._path, {"values": self.values, "done": self.done})
            self._due = _next_save(start)


class Snapshot:
    """The state of a job that one process does in steps. Given a ``key``, an open journal keeps it."""

    def __init__(self, key: Callable[[], str] | None) -> None:
        self._path: Path | None = None
        self._due = time.monotonic() + _LEAST_SECONDS
        if key is not None and (journal := _journal.get()) is not None:
            self._path = journal.folder / f"search-{key()}.safetensors"
            journal.used.add(self._path)

    def earlier(self) -> dict[str, Tensor]:
        """What a stopped run left, if anything."""
        return read_tensors(self._path) if self._path is not None and self._path.exists() else {}

    def keep(self, state: dict[str, Tensor], *, is_final: bool = False) -> None:
        start = time.monotonic()
        if self._path is not None and (is_final or start >= self._due):
            write_tensors(self._path, state)
            self._due = _next_save(start)


def _next_save(start: float) -> float:
    """When to save again, after a save that began at ``start``."""
    return start + max(_LEAST_SECONDS, (time.monotonic() - start) / _SLOWDOWN)


def _padded(values: Tensor, count: int) -> Tensor:
    missing = count - values.shape[-1]
    return F.pad(values, (0, missing), value=torch.nan) if missing else values
