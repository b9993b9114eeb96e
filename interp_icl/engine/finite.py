"""NaN and infinity stop a job where they appear, since a later step could turn them into a number."""

from torch import Tensor


class NotFiniteError(ValueError):
    """A model gave NaN or an infinite value."""


def require_finite(values: Tensor, what: str) -> None:
    """``what`` is a plural, such as "The model's outputs"."""
    # The extremes carry any NaN, and need no second tensor of this size.
    if (
        values.is_floating_point()
        and values.numel()
        and not all(end.isfinite() for end in values.detach().aminmax())
    ):
        raise NotFiniteError(
            f"{what} are NaN or infinite for some prompts. A weight may be NaN, the model may overflow in "
            "its dtype (use float32), or an edit may leave a token with nothing to attend to."
        )
