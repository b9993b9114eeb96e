"""Per-prompt values along labelled axes."""

from interp_icl.results.base import Result


class Values(Result):
    """Per-prompt values along labelled axes."""


def join(results: dict[str, Result], axis: str) -> Values:
    """Several results as one."""
    raise NotImplementedError
