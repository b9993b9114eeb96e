"""Run the pieces of a job, in all processes and from where it stopped, and put their values together."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from interp_icl import cluster
from interp_icl.engine.jobs.journal import Table, resumable
from interp_icl.engine.sites import Place
from interp_icl.models.memory import release_memory
from interp_icl.progress import progress_bar
from interp_icl.prompts.core import digest


class Piece(NamedTuple):
    """Some prompts, and the rows of the job's values that this piece gives for them."""

    ids: Tensor
    rows: Tensor = torch.zeros(1, dtype=torch.long)

    @property
    def size(self) -> int:
        return len(self.ids) * len(self.rows)


class Found(NamedTuple):
    """A piece's values [row, prompt, ...] on the CPU, and any activations that it read."""

    values: Tensor
    kept: dict[Place, Tensor] | None = None


Task = Callable[[Piece, Callable[[float], None]], Found]
"""Does a piece, and tells the function that it is given of each finished fraction."""


def dispatch(
    pieces: list[Piece],
    task: Task,
    prompts: int,
    key: Callable[[], str],
    receive: Callable[[Tensor, dict[Place, Tensor]], None],
    *,
    journal: bool,
    progress: bool,
) -> Tensor:
    """The values [row, prompt, ...]. Every process gets all of them, and ``receive``s all that was read.

    Args:
        journal: Whether ``key`` tells all that decides the values, so that they can be kept.
    """
    cluster.require_same(lambda: f"{key()} {digest(*(part for piece in pieces for part in piece))}")
    rows = 1 + max(int(piece.rows.max()) for piece in pieces)
    table = Table(rows, prompts, key if journal else None)
    todo = [piece for piece in pieces if not table.done[piece.rows[:, None], piece.ids].all()]
    if progress and cluster.rank() == 0 and table.done.any():
        print(f"Resuming a sweep of which {table.done.double().mean():.0%} was done.", file=sys.stderr)
    for ids, kept in table.earlier_reads():
        receive(ids, kept)
    processes = cluster.size()

    def do(piece: Piece) -> Found:
        with resumable(None):  # the passes inside a piece are part of it
            found = task(
                piece, lambda fraction: bar.update(min(fraction * processes * piece.size, total - bar.n))
            )
        if processes == 1 or not found.kept:
            return found
        # A view would be sent with all of its storage.
        return Found(found.values, {place: rows.to("cpu", copy=True) for place, rows in found.kept.items()})

    total = sum(piece.size for piece in todo)
    released = time.monotonic()
    with progress_bar(total, progress) as bar:
        try:
            for piece, found in cluster.spread(todo, do):
                if found.kept is not None:
                    receive(piece.ids, found.kept)
                    table.keep_read(piece.ids, found.kept)
                table.put(piece.rows, piece.ids, found.values)
                if time.monotonic() - released > 1:  # it costs a few percent of a second to get it again
                    release_memory()
                    released = time.monotonic()
        finally:
            table.save()
    return table.values
