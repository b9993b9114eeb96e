"""Call the functions that edits take as values, and refuse those whose result would depend on batching."""

import torch
from torch import Tensor

from interp_icl.engine.edits import Edit
from interp_icl.engine.sites import SITES

_TOLERANCE = 1e-2  # of the change that it makes


class EditFunctions:
    """The engine passes a function whatever tokens it is computing, so each must be treated alone.

    That is tested once for each function, on the first tokens that it gets in a batch.
    """

    def __init__(self) -> None:
        self._tested: set[int] = set()

    def result(self, edit: Edit, old: Tensor) -> Tensor:
        """What an edit's function gives for activations [variant, token, head, width], in that shape."""
        given = old.flatten(0, 1) if SITES[edit.site].has_heads else old.flatten(0, 2)
        given = given.to(torch.promote_types(given.dtype, torch.float32))
        result = _called(edit, given)
        if id(edit.value) not in self._tested:
            _require_tokenwise(edit, given.detach(), result.detach())
            self._tested.add(id(edit.value))
        return result.reshape(old.shape)


def _called(edit: Edit, given: Tensor) -> Tensor:
    assert callable(edit.value)
    result = edit.value(given.clone())
    if not isinstance(result, Tensor) or result.shape != given.shape:
        returned = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"The function of the edit '{edit}' must return a tensor of the shape that it is given, here "
            f"{tuple(given.shape)}, and not {returned}."
        )
    return result.to(given)


def _require_tokenwise(edit: Edit, given: Tensor, result: Tensor) -> None:
    """The last token must give the same alone as it does among the others, and beside a changed copy."""
    token, expected = given[-1:], result[-1:].double()
    change = (expected - token).norm()
    allowed = _TOLERANCE * change + 8 * torch.finfo(given.dtype).eps * token.double().norm()
    for trial in (token, torch.cat([-token, token])):
        if (_called(edit, trial)[-1:] - expected).norm() > allowed:
            raise ValueError(
                f"The function of the edit '{edit}' gives a token another result when it gets other tokens "
                "with it, or is called again. It must treat each token alone. For a mean, use icl.Mean. For "
                "noise, draw a tensor with a value for each prompt."
            )
