"""A transformer whose 2N + 4 layers take one step of gradient descent on an N-layer network (Wu et al.)."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from transformer_lens.HookedRootModule import HookedRootModule

from interp_icl.checks import one_of, positive, whole_number
from interp_icl.theory.deep_descent.approximation import ReluSum, sum_of_relus
from interp_icl.theory.deep_descent.relu_layers import HeadLayer, Heads, MLPLayer, Rows, Units

MAX_ENTRIES = 50_000_000
KINK = 2**-22
_RESOLVED = 2**30
_GATE = 1e100  # more than any residual; times a query's flag, it shuts that token's gradient off
_SIGNS = 1, -1  # relu(z) - relu(-z) = z

Activation = Literal["relu", "sigmoid"]
_Layer = Callable[[], nn.Module]  # makes a layer: each step needs hook points of its own


def _numbers(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _units(columns: list[Tensor], scales: Tensor, to: Tensor, sign: float) -> Units:
    """Add ``sign * relu(scales . columns)`` to the columns ``to``."""
    inputs = torch.stack(torch.broadcast_tensors(*columns), 1)
    return Units(Rows.of(inputs, scales), Rows.of(to, sign))


class DescentTransformer(HookedRootModule):
    """Takes steps of gradient descent on a deep network, in its forward pass.

    Its weights depend on these settings only. Each token holds an example and a copy of the network.

    Args:
        widths: Of the inputs and of each layer of the network, which has no biases.
        examples, queries: How many tokens of each kind it takes. Queries get a prediction and no gradient.
        clip: Keep each weight within this size.
        limit, segments: The sigmoid and its derivative are interpolated from ``-limit`` to ``limit``.
        kink: The ReLU's derivative rises from 0 to 1 over this distance, and holds up to 2**30 times it.

    Attributes:
        rows: Where each quantity is in a token: ``x``, ``y``, and for each layer ``j`` from 1, its weights
            ``Wj``, output ``pj``, activation derivative ``gj``, and loss gradient before the activation
            ``sj``.
    """

    def __init__(
        self,
        widths: Sequence[int],
        examples: int,
        queries: int = 0,
        *,
        lr: float = 0.1,
        steps: int = 1,
        activation: Activation = "relu",
        clip: float | None = None,
        limit: float = 10.0,
        segments: int = 320,
        kink: float = KINK,
    ) -> None:
        super().__init__()
        one_of("activation", activation, get_args(Activation))
        self.widths = [whole_number("Each width", width, 1) for width in widths]
        self.depth = whole_number("The number of weight matrices", len(widths) - 1, 1)
        self.examples = whole_number("examples", examples, 1)
        self.count = examples + whole_number("queries", queries, 0)
        self.steps = whole_number("steps", steps, 1, 10_000)
        self.activation = activation
        self.limit = positive("limit", limit)
        self.kink = positive("kink", kink)
        if activation == "relu":
            self.function = ReluSum(_numbers(1), _numbers(1), _numbers(0))
            self.derivative = ReluSum(_numbers(1 / kink, -1 / kink), _numbers(1, 1), _numbers(0, -kink))
        else:
            self.function = sum_of_relus(torch.sigmoid, limit, segments)
            self.derivative = sum_of_relus(lambda z: z.sigmoid() * (-z).sigmoid(), limit, segments)
        entries = sum(a * b for a, b in pairwise(widths)) * max(self.count, len(self.function.weight))
        whole_number("Weights times tokens, or times segments,", entries, 1, MAX_ENTRIES)
        self._lay_out()
        step = self._step(positive("lr", lr), None if clip is None else positive("clip", clip))
        forward_pass = step[: self.depth] if queries else []
        self.blocks = nn.ModuleList(make() for make in step * steps + forward_pass)
        self.setup()

    def _lay_out(self) -> None:
        layers = range(1, self.depth + 1)
        shapes: dict[str, tuple[int, ...]] = {"x": (self.widths[0],), "y": (self.widths[-1],)}
        shapes |= {f"W{j}": (self.widths[j], self.widths[j - 1]) for j in layers}
        scratch = {f"{kind}{j}": (self.widths[j],) for kind in "pgs" for j in layers}
        shapes |= scratch | {"u": (self.widths[-1],), "one": (1,), "query": (1,)}
        sizes = [torch.Size(shape).numel() for shape in shapes.values()]
        self.width = sum(sizes)
        columns = dict(zip(shapes, torch.arange(self.width).split(sizes), strict=True))
        self.rows = {name: columns[name].view(shape) for name, shape in shapes.items()}
        self._weight_columns = torch.cat([columns[f"W{j}"] for j in layers])
        self._scratch_columns = torch.cat([columns[name] for name in (*scratch, "u")])

    def _input(self, j: int) -> Tensor:
        return self.rows[f"p{j - 1}" if j > 1 else "x"]

    def _activate(self, j: int, terms: ReluSum, to: str) -> Heads:
        """A head for each unit and term. All keys hold the same weights, so their mean is any one's."""
        one = self.rows["one"]
        inputs = self._input(j)
        weights = self.rows[f"W{j}"]
        scales = torch.cat([terms.slope[:, None].expand(-1, len(inputs)), terms.offset[:, None]], 1)
        queries = Rows.of(torch.cat([inputs, one]), scales)
        keys = Rows.of(torch.cat([weights, one.expand(len(weights), 1)], 1)[:, None])
        values = Rows.of(one, terms.weight[:, None])
        return Heads.of(queries, keys, values, self.rows[to][:, None, None])

    def _residual(self) -> list[Units]:
        """The output minus the target, or zero for a query."""
        columns = [self.rows[name] for name in (f"p{self.depth}", "y", "query")]
        return [_units(columns, _numbers(sign, -sign, -_GATE), self.rows["u"], sign) for sign in _SIGNS]

    def _backpropagate(self, j: int) -> Heads:
        """The gradient from the layer above, or the residual, times the activation's derivative."""
        rows = self.rows
        if j == self.depth:
            q, k = rows["u"][:, None], rows["one"]
        else:
            q, k = rows[f"s{j + 1}"], rows[f"W{j + 1}"].T
        return Heads.of(Rows.of(q), Rows.of(k), Rows.of(rows[f"g{j}"][:, None]), rows[f"s{j}"][:, None])

    def _update(self, j: int, lr: float) -> Heads:
        """Add the step to every token's copy of a layer's weights."""
        signs = _numbers(*_SIGNS)[:, None, None]
        size = -signs * lr * self.count / self.examples  # attention takes the mean over all tokens
        queries = Rows.of(self.rows["one"], signs)
        keys = Rows.of(self.rows[f"s{j}"][:, None])
        return Heads.of(queries, keys, Rows.of(self._input(j), size), self.rows[f"W{j}"])

    def _clean_up(self, clip: float | None) -> list[Units]:
        """Set the scratch rows to zero, and take off whatever of a weight lies beyond ``clip``."""
        scratch, weights = self._scratch_columns, self._weight_columns
        units = [_units([scratch], _numbers(sign), scratch, -sign) for sign in _SIGNS]
        if clip is not None:
            columns = [weights, self.rows["one"]]
            units += [_units(columns, _numbers(sign, -clip), weights, -sign) for sign in _SIGNS]
        return units

    def _step(self, lr: float, clip: float | None) -> list[_Layer]:
        layers = range(1, self.depth + 1)
        return [
            *(partial(HeadLayer, [self._activate(j, self.function, f"p{j}")]) for j in layers),
            partial(HeadLayer, [self._activate(j, self.derivative, f"g{j}") for j in layers]),
            partial(MLPLayer, self._residual()),
            *(partial(HeadLayer, [self._backpropagate(j)], diagonal=True) for j in reversed(layers)),
            partial(HeadLayer, [self._update(j, lr) for j in layers]),
            partial(MLPLayer, self._clean_up(clip)),
        ]

    def tokens(self, xs: Tensor, ys: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The model's input [token, width]. ``xs`` holds the examples' inputs, and then the queries."""
        tokens = torch.zeros(self.count, self.width, dtype=torch.float64)
        tokens[:, self.rows["x"]] = xs.double()
        tokens[: self.examples, self.rows["y"]] = ys.double()
        tokens[:, self.rows["one"]] = 1
        tokens[self.examples :, self.rows["query"]] = 1
        for j, weight in enumerate(weights, 1):
            tokens[:, self.rows[f"W{j}"]] = weight.double()
        return tokens

    def forward(self, tokens: Tensor) -> Tensor:
        return self.descend(tokens)[0]

    def descend(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The output tokens, and the network's weights at the start and after each step [step, weight]."""
        trajectory = []
        for index, block in enumerate(self.blocks):
            step, place = divmod(index, 2 * self.depth + 4)
            if place == 0 and step < self.steps:
                trajectory.append(tokens[0, self._weight_columns])
            if place < self.depth:
                self._check_range(tokens, place + 1, step)
            tokens = block(tokens)
        return tokens, torch.stack([*trajectory, tokens[0, self._weight_columns]])

    def _check_range(self, tokens: Tensor, j: int, step: int) -> None:
        """This only watches: nothing of it enters the tokens."""
        z = tokens[:, self._input(j)] @ tokens[0, self.rows[f"W{j}"]].T
        z = z[: self.examples] if step < self.steps else z[self.examples :]
        where = f"After {step} steps, layer {j} has a pre-activation of"
        # The ReLU's derivative is a difference of two terms of size z / kink, so rounding grows with that.
        name, largest = (
            ("kink", self.kink * _RESOLVED) if self.activation == "relu" else ("limit", self.limit)
        )
        if not z.abs().max() < largest:
            raise ValueError(
                f"{where} size {z.abs().max():.3g}, outside the approximated range. Scale the data down, "
                f"lower lr, or raise {name}=."
            )
        inside = (z > 0) & (z < self.kink)
        if self.activation == "relu" and step < self.steps and inside.any():
            raise ValueError(
                f"{where} {z[inside].min():.3g}, where the derivative is not exact. Lower kink=."
            )
