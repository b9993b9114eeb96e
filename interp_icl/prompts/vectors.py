"""Prompts of vectors, for the small models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.prompts import corruption
from interp_icl.prompts.choices import Choices
from interp_icl.prompts.core import (
    HAND_SET,
    MAX_PROMPTS,
    Prompts,
    Role,
    check_context,
)
from interp_icl.prompts.origin import Item, Origin
from interp_icl.prompts.schemes import MAX_TOKENS, SCHEMES


@dataclass(frozen=True)
class Examples:
    """Inputs [prompt, point, dim]; labels, with and without noise [prompt, point]; and true parameters."""

    xs: Tensor
    ys: Tensor
    noiseless: Tensor
    parameters: dict[str, Tensor] = field(default_factory=dict)

    def points(self, index: slice | Sequence[int]) -> Examples:
        return Examples(self.xs[:, index], self.ys[:, index], self.noiseless[:, index], self.parameters)

    def subset(self, index: list[int]) -> Examples:
        parameters = {name: values[index] for name, values in self.parameters.items()}
        return Examples(self.xs[index], self.ys[index], self.noiseless[index], parameters)


class Reader(NamedTuple):
    """How a model takes examples."""

    dim: int
    layout: str
    scheme: str
    classes: int
    n_ctx: int

    @property
    def tokens_per_example(self) -> int:
        return 1 if self.layout == "merged" else 2

    @property
    def predicts_every_example(self) -> bool:
        """Whether the output at each example's x is a prediction from the examples before it."""
        return self.layout != "merged" and self.scheme == "causal"

    @property
    def hides_own_label(self) -> bool:
        """Whether that output is a prediction from other examples, though not one that a query would get."""
        return self.layout != "merged" and self.scheme.startswith(("invicl", "causal/"))

    def check(self, dim: int, shots: int) -> None:
        if dim != self.dim:
            raise ValueError(f"The inputs have {dim} dimensions, and the model takes {self.dim}.")
        tokens = shots * self.tokens_per_example * (1 + self.scheme.startswith("invicl")) + 1
        check_context(tokens, MAX_TOKENS)
        symmetric = getattr(SCHEMES[self.scheme], "symmetric", False)
        check_context(self.tokens_per_example + 1 if symmetric else tokens, self.n_ctx)

    def tokens(self, xs: Tensor, ys: Tensor, shots: int) -> Tensor:
        """Tokens ``(x, y, whether it holds a label)``. The points after ``shots`` are queries."""
        labels = F.one_hot(ys[:, :shots], self.classes) if self.classes else ys[:, :shots, None]
        step = self.tokens_per_example
        tokens = xs.new_zeros(len(xs), shots * (step - 1) + xs.shape[1], self.dim + labels.shape[2] + 1)
        context, labelled = tokens[:, : shots * step], tokens[:, step - 1 : shots * step : step]
        context[:, ::step, : self.dim], tokens[:, shots * step :, : self.dim] = xs[:, :shots], xs[:, shots:]
        labelled[..., self.dim : -1], labelled[..., -1] = labels, 1
        if self.layout == "paired":
            labelled[..., : self.dim] = xs[:, :shots]
        return tokens


def reader_of(model: Any) -> Reader:
    reader = getattr(getattr(model, "original_model", model), "reader", None)
    if not isinstance(reader, Reader):
        raise ValueError(
            "Regression prompts need a small model that reads vectors, such as one from icl.train."
        )
    return reader


@dataclass(frozen=True, eq=False, repr=False)
class RegressionPrompts(Prompts):
    """Prompts that carry their examples. Targets are the noiseless values, so errors are excess risks."""

    origin: VectorOrigin

    @property
    def xs(self) -> Tensor:
        """The inputs [prompt, point, dim], queries last."""
        return self.origin.examples.xs

    @property
    def ys(self) -> Tensor:
        """The labels, with noise [prompt, point]."""
        return self.origin.examples.ys

    @property
    def noiseless(self) -> Tensor:
        """The function's own values [prompt, point]."""
        return self.origin.examples.noiseless

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The true parameters of each prompt's function, such as ``w`` [prompt, dim]."""
        return self.origin.examples.parameters

    @property
    def first_layer_differs(self) -> bool:
        return super().first_layer_differs and self.origin.reader.layout == "separate"

    def in_order(self) -> Self:
        """Several queries all stand where one would, and each sees only the examples and itself."""
        index, asks = torch.arange(self.roles.shape[1]), self.roles[0] == Role.QUERY_INPUT
        mask = (index[:, None] >= index) & ~asks | (index[:, None] == index)
        return replace(
            self,
            mask=mask.expand(len(self), -1, -1) if asks.sum() > 1 else None,
            positions=index.clamp(max=int((~asks).sum())).expand_as(self.roles),
        )

    def last_tokens(self) -> Tensor:
        """Each of several queries is the last token before its own answer."""
        return self.select("query")

    def arrange(self, rebuilt: Prompts) -> Prompts:
        if not self.schemes and not self._as_built():
            raise ValueError(HAND_SET)
        return super().arrange(rebuilt) if self.schemes else replace(rebuilt, numbering=self.numbering)

    def _derived(self, rebuilt: Prompts, **about: Any) -> Prompts:
        return replace(super()._derived(rebuilt, **about), queries=self.queries)

    def _as_built(self) -> bool:
        built = cast(VectorOrigin, self.origin.subset([0])).build()
        by_rule = self.mask is None and built.mask is None and self.rule == built.rule
        return bool((self.positions == built.positions).all()) and (
            by_rule or bool((self.visible() == built.visible()).all())
        )

    def growing(self, counts: Sequence[int]) -> Iterator[Prompts]:
        """Prompts whose scored positions, in order, predict each count's point from those before it."""
        origin = self.origin
        if origin.reader.predicts_every_example and not self.schemes and self._as_built():
            longest = replace(
                origin, examples=origin.examples.points(slice(counts[-1] + 1)), shots=counts[-1]
            )
            yield self.arrange(longest.build(also_scored=counts))
        else:
            for count in counts:
                yield self.arrange(origin.cut(count, True))


@dataclass(frozen=True)
class VectorOrigin(Origin):
    """The examples behind regression prompts, and the task that drew them, if one did."""

    reader: Reader
    examples: Examples
    shots: int
    task: Any = None

    def build(self, also_scored: Sequence[int] = ()) -> RegressionPrompts:
        """``also_scored`` lists examples whose x is scored as well as the queries."""
        examples, step, shots = self.examples, self.reader.tokens_per_example, self.shots
        inputs = self.reader.tokens(examples.xs, examples.ys, shots)
        count, width = inputs.shape[:2]
        index = torch.arange(width)
        asks = index >= shots * step
        point = torch.where(asks, index - shots * (step - 1), index // step)
        roles = torch.where(index % step == step - 1, Role.LABEL, Role.INPUT).masked_fill(
            asks, Role.QUERY_INPUT
        )
        scored = asks.clone()
        scored[[example * step for example in also_scored]] = True
        prompts = RegressionPrompts(
            inputs=inputs,
            roles=roles.to(torch.int8).expand(count, -1),
            demos=point.masked_fill(asks, -1).int().expand(count, -1),
            last=torch.full((count,), width - 1),
            scored=scored.expand(count, -1),
            targets=examples.noiseless[:, point],
            positions=index.expand(count, -1),
            queries=torch.arange(count),
            origin=self,
            settings={"layout": self.reader.layout, "scheme": self.reader.scheme},
        )
        return cast(RegressionPrompts, SCHEMES[self.reader.scheme](prompts.in_order()))

    def check(self, model: Any, prompts: Prompts) -> None:
        for name, made_for, given in zip(Reader._fields, self.reader, reader_of(model), strict=True):
            if made_for != given and name != "n_ctx":
                raise ValueError(
                    f"These prompts were made for a model with {name} {made_for!r}, not {given!r}."
                )

    def subset(self, index: list[int]) -> Origin:
        return replace(self, examples=self.examples.subset(index))

    def token_names(self, prompts: Prompts, index: int) -> list[str]:
        label = "y{0}" if self.reader.layout == "separate" else "x{0},y{0}"
        names = {Role.INPUT: "x{0}", Role.LABEL: label, Role.QUERY_INPUT: "query"}
        roles, demos = prompts.roles[index].tolist(), prompts.demos[index].tolist()
        return [names[role].format(demo + 1) for role, demo in zip(roles, demos, strict=True)]

    def target_names(self, prompts: Prompts, index: int) -> list[str]:
        return [f"{target:.4g}" for target in prompts.targets[index][prompts.scored[index]].tolist()]

    def control(self, kind: str, seed: int) -> Prompts:
        ys = self.examples.ys.clone()
        right = self.examples.ys[:, : self.shots]
        if self.reader.classes:
            ys[:, : self.shots] = corruption.corrupted_classes(kind, right, self.reader.classes, seed)
        else:
            ys[:, : self.shots] = corruption.corrupted_numbers(kind, right, seed)
        stayed = int((ys[:, : self.shots] == right).sum()) / max(1, right.numel())
        prompts = replace(self, examples=replace(self.examples, ys=ys)).build()
        return replace(prompts, settings=prompts.settings | {"labels_right": stayed})

    def cut(self, shots: int, ask_next: bool) -> Prompts:
        asked = [shots] if ask_next else range(self.shots, self.examples.ys.shape[1])
        return replace(self, examples=self.examples.points([*range(shots), *asked]), shots=shots).build()

    def reordered(self, order: list[int]) -> Prompts:
        queries = range(self.shots, self.examples.ys.shape[1])
        return replace(self, examples=self.examples.points([*order, *queries])).build()

    def contents(self, prompts: Prompts) -> list[Item]:
        """With several queries, the query and the answer each have an axis for them."""
        examples, shots = self.examples, self.shots
        asked = shots if examples.ys.shape[1] == shots + 1 else slice(shots, None)
        return [
            Item(tuple(zip(xs[:shots], ys[:shots], strict=True)), xs[asked], targets[asked])
            for xs, ys, targets in zip(examples.xs, examples.ys, examples.noiseless, strict=True)
        ]

    def answering(self, prompts: Prompts, source: Prompts) -> Prompts:
        if source.most_scored != prompts.most_scored:
            raise ValueError("The two sets of prompts must have the same number of queries in each.")
        targets = self.examples.noiseless.clone()
        targets[:, self.shots :] = source.targets[source.scored].view(len(source), -1)
        return prompts.arrange(replace(self, examples=replace(self.examples, noiseless=targets)).build())

    def task_ids(self) -> Tensor | None:
        parts = [p.reshape(len(p), -1).double() for p in self.examples.parameters.values()]
        return torch.cat(parts, 1).unique(dim=0, return_inverse=True)[1] if parts else None

    def repeating(self, model: Any, like: Prompts, seed: int) -> tuple[Prompts, Tensor]:
        """The query repeats the first example's x, so the key to copy from is that example's label."""
        prompts = like.arrange(replace(self, examples=self.examples.points([*range(self.shots), 0])).build())
        return prompts, prompts.scored

    def copied(self, prompts: Prompts) -> Tensor:
        return prompts.token_at("labels", 0)[:, None]

    def choices(self) -> Choices:
        if self.examples.ys.shape[1] != self.shots + 1:
            raise ValueError("This metric takes one query for each prompt.")
        classes, correct = self.reader.classes, self.examples.noiseless[:, -1]
        right = F.one_hot(correct, classes).bool()
        return Choices(list(map(str, range(classes))), [[label] for label in range(classes)], right, ~right)

    def questions(self, prompts: Prompts) -> list[bytes]:
        asked = torch.column_stack([self.examples.xs[:, -1].float(), self.examples.noiseless[:, -1].float()])
        return [row.tobytes() for row in asked.numpy()]


def numeric(prompts: Prompts, job: str, one_query: bool = False) -> RegressionPrompts:
    """Refuse any but regression prompts with numeric labels."""
    if not isinstance(prompts, RegressionPrompts) or prompts.origin.reader.classes:
        raise ValueError(f"{job} is for regression prompts with numeric labels.")
    if one_query and prompts.most_scored > 1:
        raise ValueError(f"{job} takes one query for each prompt.")
    return prompts


def typed_labels(examples: Examples, classes: int) -> Examples:
    """Labels as floats like the inputs or, for a categorical model, as class numbers."""
    dtype = torch.long if classes else examples.xs.dtype
    for labels in (examples.ys, examples.noiseless) if classes else ():
        if not torch.isin(labels, torch.arange(classes)).all():
            raise ValueError(f"This model's labels are the class numbers 0 to {classes - 1}.")
    return replace(examples, ys=examples.ys.to(dtype), noiseless=examples.noiseless.to(dtype))


def prompts_for(
    model: Any, examples: Examples, queries: int, about: dict[str, Any], task: Any = None
) -> RegressionPrompts:
    """Lay examples out for a model. The last ``queries`` points are asked, and the rest are shown."""
    reader, points = reader_of(model), examples.xs.shape[1]
    shots = points - whole_number("queries", queries, 1, min(points, MAX_TOKENS))
    reader.check(examples.xs.shape[2], shots)
    prompts = VectorOrigin(reader, typed_labels(examples, reader.classes), shots, task).build()
    return replace(prompts, settings=about | prompts.settings)


def regression_prompts(model: Any, xs: Any, ys: Any, *, queries: int = 1) -> RegressionPrompts:
    """Prompts from your own arrays: ``xs`` [prompt, point, dim] and ``ys`` [prompt, point].

    The last ``queries`` points are asked. Their labels are the targets, and the model never sees them.
    """
    xs, ys = numbers("xs", xs), numbers("ys", ys)
    if xs.ndim != 3 or ys.shape != xs.shape[:2]:
        raise ValueError(
            f"xs must be [prompt, point, dim] and ys [prompt, point], "
            f"but their shapes are {tuple(xs.shape)} and {tuple(ys.shape)}."
        )
    whole_number("The number of prompts", len(xs), 1, MAX_PROMPTS)
    xs = xs.to(torch.promote_types(xs.dtype, torch.float32))
    prompts = prompts_for(model, Examples(xs, ys, ys), queries, {})
    return replace(prompts, queries=xs.flatten(1).unique(dim=0, return_inverse=True)[1])


def numbers(name: str, array: Any) -> Tensor:
    try:
        tensor = (
            array.detach().cpu().clone() if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
        )
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers.") from None
    if not tensor.isfinite().all():
        raise ValueError(
            f"{name} has NaN or infinite values, first at {(~tensor.isfinite()).nonzero()[0].tolist()}."
        )
    return tensor
