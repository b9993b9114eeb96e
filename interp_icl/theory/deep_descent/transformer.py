"""A transformer whose 2N + 4 layers take one step of gradient descent on an N-layer network (Wu et al.)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from transformer_lens.HookedRootModule import HookedRootModule

from interp_icl.checks import one_of, positive, whole_number
from interp_icl.theory.deep_descent.approximation import ReluSum, sum_of_relus
from interp_icl.theory.deep_descent.relu_layers import HeadLayer, Heads, MLPLayer, Rows, Units

MAX_ENTRIES = 50_000_000
_RESOLVED = 2**30
_GATE = 1e100  # more than any residual; times a query's flag, it shuts that token's gradient off


def _numbers(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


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
        activation: str = "relu",
        clip: float | None = None,
        limit: float = 10.0,
        segments: int = 320,
        kink: float = 2**-22,
    ) -> None:
        super().__init__()
        one_of("activation", activation, ("relu", "sigmoid"))
        self.widths = [whole_number("Each width", width, 1) for width in widths]
        self.depth = whole_number("The number of weight matrices", len(widths) - 1, 1)
        self.examples, self.count = whole_number("examples", examples, 1), examples + queries
        self.steps, self.activation = whole_number("steps", steps, 1, 10_000), activation
        self.limit, self.kink = positive("limit", limit), positive("kink", kink)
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
        plan = step * steps + step[: self.depth] * (whole_number("queries", queries, 0) > 0)
        self.blocks = nn.ModuleList(kind(*arguments) for kind, *arguments in plan)
        self.setup()

    def _lay_out(self) -> None:
        shapes: dict[str, tuple[int, ...]] = {"x": (self.widths[0],), "y": (self.widths[-1],)}
        shapes |= {f"W{j}": (b, a) for j, (a, b) in enumerate(pairwise(self.widths), 1)}
        scratch = {f"{kind}{j}": (self.widths[j],) for kind in "pgs" for j in range(1, self.depth + 1)}
        shapes |= scratch | {"u": (self.widths[-1],), "one": (1,), "query": (1,)}
        sizes = [torch.Size(shape).numel() for shape in shapes.values()]
        self.width, self.scratch = sum(sizes), [*scratch, "u"]
        parts = zip(shapes.items(), torch.arange(self.width).split(sizes), strict=True)
        self.rows = {name: own.view(shape) for (name, shape), own in parts}

    def _input(self, j: int) -> Tensor:
        return self.rows[f"p{j - 1}" if j > 1 else "x"]

    def _activate(self, j: int, terms: ReluSum, to: str) -> Heads:
        """A head for each unit and term. All keys hold the same weights, so their mean is any one's."""
        one, inputs, weights = self.rows["one"], self._input(j), self.rows[f"W{j}"]
        scales = torch.cat([terms.slope[:, None].expand(-1, len(inputs)), terms.offset[:, None]], 1)
        keys = Rows.of(torch.cat([weights, one.expand(len(weights), 1)], 1)[:, None])
        values = Rows.of(one, terms.weight[:, None])
        return Heads.of(Rows.of(torch.cat([inputs, one]), scales), keys, values, self.rows[to][:, None, None])

    def _step(self, lr: float, clip: float | None) -> list[tuple]:
        rows, layers, signs = self.rows, range(1, self.depth + 1), _numbers(1, -1)[:, None, None]
        plan: list[tuple] = [(HeadLayer, [self._activate(j, self.function, f"p{j}")]) for j in layers]
        plan.append((HeadLayer, [self._activate(j, self.derivative, f"g{j}") for j in layers]))

        def units(columns: list[Tensor], scales: Tensor, to: Tensor, sign: float) -> Units:
            return Units(
                Rows.of(torch.stack(torch.broadcast_tensors(*columns), 1), scales), Rows.of(to, sign)
            )

        residual = [rows[f"p{self.depth}"], rows["y"], rows["query"]]
        plan.append((MLPLayer, [units(residual, _numbers(e, -e, -_GATE), rows["u"], e) for e in (1, -1)]))
        for j in reversed(layers):
            top = j == self.depth
            q, k = (rows["u"][:, None], rows["one"]) if top else (rows[f"s{j + 1}"], rows[f"W{j + 1}"].T)
            heads = Heads.of(Rows.of(q), Rows.of(k), Rows.of(rows[f"g{j}"][:, None]), rows[f"s{j}"][:, None])
            plan.append((HeadLayer, [heads], True))
        size = (
            -signs * lr * self.count / self.examples
        )  # relu(s) - relu(-s) = s, and the mean is over all tokens
        q_rows = Rows.of(rows["one"], signs)
        updates = [
            Heads.of(q_rows, Rows.of(rows[f"s{j}"][:, None]), Rows.of(self._input(j), size), rows[f"W{j}"])
            for j in layers
        ]
        scratch = torch.cat([rows[name] for name in self.scratch])
        final = [units([scratch], _numbers(e), scratch, -e) for e in (1, -1)]
        if clip is not None:
            weights = torch.cat([rows[f"W{j}"].flatten() for j in layers])
            final += [units([weights, rows["one"]], _numbers(e, -clip), weights, -e) for e in (1, -1)]
        return [*plan, (HeadLayer, updates), (MLPLayer, final)]

    def tokens(self, xs: Tensor, ys: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The model's input [token, width]. ``xs`` holds the examples' inputs, and then the queries."""
        tokens, rows = torch.zeros(self.count, self.width, dtype=torch.float64), self.rows
        tokens[:, rows["x"]], tokens[: self.examples, rows["y"]] = xs.double(), ys.double()
        tokens[:, rows["one"]], tokens[self.examples :, rows["query"]] = 1, 1
        for j, weight in enumerate(weights, 1):
            tokens[:, rows[f"W{j}"]] = weight.double()
        return tokens

    def forward(self, tokens: Tensor) -> Tensor:
        return self.descend(tokens)[0]

    def descend(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The output tokens, and the network's weights at the start and after each step [step, weight]."""
        weights, path = torch.cat([self.rows[f"W{j + 1}"].flatten() for j in range(self.depth)]), []
        for index, block in enumerate(self.blocks):
            step, place = divmod(index, 2 * self.depth + 4)
            if place == 0 and step < self.steps:
                path.append(tokens[0, weights])
            if place < self.depth:
                self._check_range(tokens, place + 1, step)
            tokens = block(tokens)
        return tokens, torch.stack([*path, tokens[0, weights]])

    def _check_range(self, tokens: Tensor, j: int, step: int) -> None:
        """This only watches: nothing of it enters the tokens."""
        z = tokens[:, self._input(j)] @ tokens[0, self.rows[f"W{j}"]].T
        z = z[: self.examples] if step < self.steps else z[self.examples :]
        where = f"After {step} steps, layer {j} has a pre-activation of"
        # The ReLU's derivative is a difference of two terms of size z / kink, so rounding grows with that.
        if not z.abs().max() < (self.limit if self.activation == "sigmoid" else self.kink * _RESOLVED):
            name = "limit" if self.activation == "sigmoid" else "kink"
            raise ValueError(
                f"{where} size {z.abs().max():.3g}, outside the approximated range. Scale the data down, "
                f"lower lr, or raise {name}=."
            )
        if self.activation == "relu" and step < self.steps and (inside := (z > 0) & (z < self.kink)).any():
            raise ValueError(
                f"{where} {z[inside].min():.3g}, where the derivative is not exact. Lower kink=."
            )
