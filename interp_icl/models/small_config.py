"""The settings of a small model."""

from typing import Literal

from interp_icl.checks import check_limit, whole_number
from interp_icl.prompts.schemes import MAX_TOKENS, named_scheme
from interp_icl.prompts.vectors import Reader
from interp_icl.settings import Float, NonNegativeInt, PositiveFloat, PositiveInt, settings_class

MAX_LAYERS = 1000
MAX_WEIGHTS = 2_000_000_000


@settings_class
class ModelConfig:
    """The shape of a small model, and the way it reads examples.

    Attributes:
        heads: One count for all layers, or a count for each.
        head_width: Likewise; by default the width divided by the layer's heads.
        attention: ``linear`` and ``relu`` average over the visible keys, in place of the softmax.
        summed: They sum over them instead.
        variant: Ren and Liu's changes to attention, of size ``strength``. ``regularised`` shrinks each
            token's weight on itself, and ``diagonal`` subtracts from it. ``augmented`` adds a small MLP to
            the keys and to the values. ``negative`` takes from each value the mean of the three that it
            scores lowest.
        mlp: The MLP's width as a multiple of the model's; 0 for none.
        positions: How many learned position embeddings there are; 0 for none.
        rotary: Whether queries and keys are turned by their position.
        vocabulary: How many different tokens the model reads and predicts; 0 if it reads vectors. A training
            config takes it from its task.
        init_scale: Multiplies the initial weights.
        layout: ``separate`` tokens for x and y; ``paired``, where y's token holds its x too; or
            ``merged``, with one token for each example.
        scheme: A scheme's name, such as ``causal``, ``context`` or ``invicl``.
        classes: 0 for a numeric output, else the number of categories.
    """

    width: PositiveInt = 64
    layers: PositiveInt = 3
    heads: PositiveInt | tuple[PositiveInt, ...] = 4
    head_width: PositiveInt | tuple[PositiveInt, ...] | None = None
    attention: Literal["softmax", "linear", "relu"] = "softmax"
    mlp: NonNegativeInt = 4
    norm: bool = True
    positions: NonNegativeInt = 0
    layout: Literal["separate", "paired", "merged"] = "paired"
    scheme: str = "causal"
    classes: NonNegativeInt = 0
    summed: bool = False
    variant: Literal["plain", "regularised", "diagonal", "augmented", "negative"] = "plain"
    strength: Float = 0.1
    rotary: bool = False
    vocabulary: NonNegativeInt = 0
    init_scale: PositiveFloat = 1.0

    def __post_init__(self) -> None:
        whole_number("layers", self.layers, 1, MAX_LAYERS)
        for name in ("heads", "head_width"):
            if isinstance(value := getattr(self, name), tuple) and len(value) != self.layers:
                raise ValueError(f"{name} lists {len(value)} layers, and the model has {self.layers}.")
        if self.head_width is None and any(self.width % count for count in self._each(self.heads)):
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}; set head_width.")
        if self.scheme == "context" and self.layout == "separate" and not self.positions:
            raise ValueError("With separate tokens, the context scheme needs positions to tell x's y.")
        named_scheme(self.scheme)
        if self.summed and self.attention == "softmax":
            raise ValueError("summed is for linear and relu attention.")
        if self.classes == 1:
            raise ValueError("classes must be 0, for a numeric output, or at least 2.")
        widths = {width for _, width in self.head_shapes()}
        if self.rotary and (len(widths) > 1 or min(widths) % 2):
            raise ValueError(f"Rotary positions need one even head width, and there are {sorted(widths)}.")
        if self.vocabulary and (self.scheme != "causal" or self.classes):
            raise ValueError("A model of tokens is causal, and has no classes apart from its vocabulary.")
        self.check_weights(dim=1)

    def check_weights(self, dim: int) -> None:
        """Refuse a model that no memory would hold."""
        attention = sum(4 * count * width for count, width in self.head_shapes())
        mlps = 2 * self.layers * self.mlp * self.width
        weights = self.width * (attention + mlps + dim + 2 * self.outputs + self.positions)
        check_limit("weights", weights, MAX_WEIGHTS, "Use a smaller width, mlp or dim, or fewer layers.")

    def _each(self, value: int | tuple[int, ...]) -> tuple[int, ...]:
        return value if isinstance(value, tuple) else (value,) * self.layers

    def head_shapes(self) -> list[tuple[int, int]]:
        """The number and the width of the heads in each layer."""
        counts = self._each(self.heads)
        widths = [self.width // n for n in counts] if self.head_width is None else self._each(self.head_width)
        return list(zip(counts, widths, strict=True))

    @property
    def outputs(self) -> int:
        return self.vocabulary or self.classes or 1

    @property
    def n_ctx(self) -> int:
        return self.positions or MAX_TOKENS

    def reader(self, dim: int) -> Reader:
        return Reader(dim, self.layout, self.scheme, self.classes, self.n_ctx)
