"""The progress bar of every long job."""

import sys
from typing import Any

from tqdm import tqdm

from interp_icl import cluster


def progress_bar(total: int, show: bool, initial: int = 0) -> Any:
    """A bar on stderr with the time left. It appears after two seconds, and updates rarely in a log file."""
    return tqdm(
        total=total,
        initial=initial,
        disable=not show or cluster.rank() > 0,
        delay=2,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 5,
        bar_format="{percentage:3.0f}% |{bar}| {elapsed}, {remaining} left{postfix}",
    )
