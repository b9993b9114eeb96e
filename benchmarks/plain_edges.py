"""Edge scores and circuits in plain PyTorch: a transformer in which every reader has its own input.

It is the oracle of the tests and the baseline of the benchmark, so it shares no code with the engine. It is
batched, its weights are frozen, and it unembeds only the scored tokens. It takes no other shortcut: every
pass runs every node on every token, and every step of EAP-IG is multiplied out at the residual width.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from interp_icl import Prompts
from interp_icl.models.kernels import frozen_linear

Function = Callable[[Tensor], Tensor]

Metric = Callable[[Tensor, Prompts], Tensor]
"""From the outputs [scored token, output] of some prompts to a value for each [prompt]."""

Circuit = Iterable[str] | Mapping[str, Tensor]
"""The names of some edges or, for each name, the tokens at which that edge is in [prompt, pos]."""


class Readers(NamedTuple):
    """The readers that read the stream at one point, and how many writers have written by then."""

    numbers: slice
    writers: int


Read = Callable[[Readers, Tensor], Tensor]
"""From the residual stream [prompt, pos, width] to the readers' inputs [reader or 1, prompt, pos, width]."""

Record = Callable[[slice, Tensor], None]
"""Is told the numbers of some writers, and their outputs [writer, prompt, pos, width]."""

_ACTIVATIONS: dict[str, Function] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def _per_prompt(values: Tensor, prompts: Prompts) -> Tensor:
    """Sum a value of each scored token within its prompt."""
    return values.new_zeros(len(prompts)).index_add(0, prompts.scored.nonzero()[:, 0], values)


def logprob(outputs: Tensor, prompts: Prompts) -> Tensor:
    return _per_prompt(-F.cross_entropy(outputs, prompts.targets[prompts.scored], reduction="none"), prompts)


def logit_diff(outputs: Tensor, prompts: Prompts) -> Tensor:
    """For answers and rivals of one token."""
    choices = prompts.origin.choices()
    assert choices.versions is None, "Subtract the logprob of the rivals from that of the answers."
    return choices.first_margins(lambda tokens: outputs[None, :, tokens], torch.arange(len(prompts)))[0]


def squared_error(outputs: Tensor, prompts: Prompts) -> Tensor:
    errors = (outputs[:, 0] - prompts.targets[prompts.scored]).square()
    return _per_prompt(errors, prompts) / prompts.scored.sum(1)


def kl(outputs: Tensor, intact: Tensor, prompts: Prompts) -> Tensor:
    """The divergence from the intact model's outputs [prompt]."""
    terms = F.kl_div(outputs.log_softmax(-1), intact.log_softmax(-1), reduction="none", log_target=True)
    return _per_prompt(terms.sum(-1), prompts)


def _weights(bridge: Any) -> tuple[Tensor, Tensor]:
    """A linear layer's frozen weight [output, input] and bias."""
    layer = bridge.original_component
    weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
    return weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()


def _affine(bridge: Any, linear: Callable[..., Tensor]) -> Function:
    weight, bias = _weights(bridge)
    return lambda x: linear(x, weight, bias)


def _norm(bridge: Any) -> Function:
    norm = getattr(bridge, "original_component", None)
    if norm is None or isinstance(norm, nn.Identity):
        return lambda x: x
    weight = norm.weight.detach()
    if isinstance(norm, nn.LayerNorm):
        return lambda x: F.layer_norm(x, weight.shape, weight, norm.bias.detach(), norm.eps)
    return lambda x: F.rms_norm(x, weight.shape, weight, norm.variance_epsilon)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The angles may cover only the first part of a head's width."""
    turning, still = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = turning.chunk(2, -1)
    turned = turning * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, still], -1) if still.numel() else turned


class _Heads:
    """A layer's attention. Under grouped keys and values, each query head has a copy of its group's."""

    def __init__(self, block: Any, model: Any, linear: Callable[..., Tensor]) -> None:
        attention = block.attn
        self.small = attention.original_component if hasattr(model.original_model, "shape") else None
        self.count = self.small.n_heads if self.small else model.cfg.n_heads
        self.linear = linear
        self.norm = _norm(block.ln1)
        self.q_norm = _norm(getattr(attention, "q_norm", None))
        self.k_norm = _norm(getattr(attention, "k_norm", None))
        self.out_weight, self.out_bias = _weights(attention.o)
        self.width = self.out_weight.shape[1] // self.count
        self.head_weights = self.out_weight.T.unflatten(0, (self.count, self.width)).contiguous()
        weights, biases = zip(*(_weights(getattr(attention, part)) for part in "qkv"), strict=True)
        self.weight = self._by_reader(weights)
        self.bias = self._by_reader(biases)

    def _by_reader(self, qkv: Sequence[Tensor]) -> Tensor:
        """[reader, head width, ...], with the q, k and v of each head in turn."""
        groups = [part.unflatten(0, (-1, self.width)) for part in qkv]
        copies = [part.repeat_interleave(self.count // len(part), 0) for part in groups]
        return torch.stack(copies, 1).flatten(0, 1)

    def attend(self, inputs: Tensor, visible: Tensor, angles: Sequence[Tensor]) -> Tensor:
        """From the readers' inputs to the mixed values [prompt, head, pos, head width]."""
        normed = self.norm(inputs)
        if len(inputs) == 1:
            projected = self.linear(normed[0], self.weight.flatten(0, 1), self.bias.flatten())
        else:
            projected = torch.einsum("rptw,rdw->ptrd", normed, self.weight) + self.bias
        q, k, v = projected.reshape(*inputs.shape[1:3], self.count, 3, self.width).permute(3, 0, 2, 1, 4)
        q, k = self.q_norm(q), self.k_norm(k)
        if angles:
            q, k = _rotated(q, *angles), _rotated(k, *angles)
        if self.small is None:
            return F.scaled_dot_product_attention(q, k, v, visible)
        if self.small.variant == "augmented":
            k, v = k + self.small.augment[0](k), v + self.small.augment[1](v)
        return self.small.mix(q, k, v, visible)

    def write(self, mixed: Tensor, numbers: slice, record: Record | None) -> Tensor:
        """What the heads add to the stream. The bias belongs to none of them, and is the same in all runs."""
        if record is None:
            return self.linear(mixed.transpose(1, 2).flatten(2), self.out_weight, self.out_bias)
        outputs = torch.einsum("phtd,hdw->hptw", mixed, self.head_weights)
        record(numbers, outputs)
        return outputs.sum(0) + self.out_bias


def _mlp(block: Any, model: Any, linear: Callable[..., Tensor]) -> Function:
    norm = _norm(block.ln2)
    activation = _ACTIVATIONS[model.cfg.act_fn]
    up = _affine(getattr(block.mlp, "in"), linear)
    down = _affine(block.mlp.out, linear)
    gate = _affine(block.mlp.gate, linear) if hasattr(block.mlp, "gate") else None

    def mlp(x: Tensor) -> Tensor:
        x = norm(x)
        return down(activation(up(x)) if gate is None else activation(gate(x)) * up(x))

    return mlp


class _Layer(NamedTuple):
    heads: _Heads
    head_readers: Readers
    head_writers: slice
    mlp: Function | None = None
    mlp_reader: Readers | None = None
    mlp_writer: slice | None = None


class _Batch(NamedTuple):
    """Some prompts, with what all passes over them share."""

    prompts: Prompts
    embedding: Tensor
    masks: list[Tensor]
    angles: list[Tensor]


def _whole_stream(readers: Readers, stream: Tensor) -> Tensor:
    return stream[None]


class PlainEdges:
    """A bridged model, rebuilt so that each reader's input can be changed and differentiated.

    A reference is always fed the answers of the prompts that it stands in for.

    Args:
        same_kernels: Use the package's matrix product in the ordinary linear layers.

    Attributes:
        names: Of the edges, reader by reader. Every edge axis is in this order.
    """

    def __init__(self, model: Any, same_kernels: bool = False) -> None:
        linear = frozen_linear if same_kernels else F.linear
        config = getattr(model.original_model, "config", None)
        self.model = model
        self.window = getattr(config, "sliding_window", None)
        self.is_parallel = getattr(config, "use_parallel_residual", False)
        self.final_norm = _norm(model.ln_final)
        self.unembed = _affine(model.unembed, linear)
        self.writers = ["input"]
        self.readers: list[str] = []
        self.names: list[str] = []
        self.layers = [self._add_layer(number, linear) for number in range(len(model.blocks))]
        self.logits_reader = self._add_readers(["logits"], len(self.writers))
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self.is_edge = torch.tensor(
            [[f"{writer}->{reader}" in self.numbers for writer in self.writers] for reader in self.readers]
        )
        self.ends = self.is_edge.nonzero()

    def _add_layer(self, number: int, linear: Callable[..., Tensor]) -> _Layer:
        block = self.model.blocks[number]
        heads = _Heads(block, self.model, linear)
        names = [f"a{number}.h{head}" for head in range(heads.count)]
        earlier = len(self.writers)
        head_readers = self._add_readers([f"{name}<{part}>" for name in names for part in "qkv"], earlier)
        head_writers = self._add_writers(names)
        if self.model.cfg.attn_only:
            return _Layer(heads, head_readers, head_writers)
        mlp_reader = self._add_readers([f"m{number}"], earlier if self.is_parallel else len(self.writers))
        mlp_writer = self._add_writers([f"m{number}"])
        mlp = _mlp(block, self.model, linear)
        return _Layer(heads, head_readers, head_writers, mlp, mlp_reader, mlp_writer)

    def _add_writers(self, names: list[str]) -> slice:
        self.writers += names
        return slice(len(self.writers) - len(names), len(self.writers))

    def _add_readers(self, names: list[str], writers: int) -> Readers:
        self.readers += names
        self.names += [f"{writer}->{reader}" for reader in names for writer in self.writers[:writers]]
        return Readers(slice(len(self.readers) - len(names), len(self.readers)), writers)

    @torch.no_grad()
    def _batch(self, prompts: Prompts) -> _Batch:
        embed = self.model.embed.original_component
        is_text = prompts.output == "token"
        embedding = embed(prompts.inputs if is_text else prompts.inputs.to(embed.weight))
        if hasattr(self.model, "pos_embed"):
            embedding = embedding + self.model.pos_embed.original_component(prompts.positions)
        angles = []
        if hasattr(self.model, "rotary_emb"):
            cos_and_sin = self.model.rotary_emb.original_component(embedding, prompts.positions)
            angles = [part[:, None] for part in cos_and_sin]
        masks = [self._mask(prompts, 0), *[self._mask(prompts, 1)] * (len(self.layers) - 1)]
        return _Batch(prompts, embedding, masks, angles)

    def _mask(self, prompts: Prompts, layer: int) -> Tensor:
        """[prompt, 1, query, key]. Padding sees everything, so that it stays finite."""
        visible = prompts.visible(layer=layer)
        if self.window:
            distances = prompts.positions[:, :, None] - prompts.positions[:, None]
            visible = visible & (distances.abs() < self.window)
        return (visible | ~prompts.real[:, :, None])[:, None]

    def _forward(self, batch: _Batch, read: Read = _whole_stream, record: Record | None = None) -> Tensor:
        """The input of the final norm [prompt, pos, width]."""
        stream = batch.embedding
        if record:
            record(slice(1), stream[None])
        for layer, visible in zip(self.layers, batch.masks, strict=True):
            before = stream
            mixed = layer.heads.attend(read(layer.head_readers, stream), visible, batch.angles)
            stream = stream + layer.heads.write(mixed, layer.head_writers, record)
            if layer.mlp:
                output = layer.mlp(read(layer.mlp_reader, before if self.is_parallel else stream))
                if record:
                    record(layer.mlp_writer, output)
                stream = stream + output[0]
        return read(self.logits_reader, stream)[0]

    def _unembedded(self, stream: Tensor, prompts: Prompts) -> Tensor:
        return self.unembed(self.final_norm(stream[prompts.scored]))

    @torch.no_grad()
    def _written(self, batch: _Batch) -> Tensor:
        """Every writer's output in an ordinary run [writer, prompt, pos, width]."""
        written = batch.embedding.new_empty(len(self.writers), *batch.embedding.shape)
        self._forward(batch, record=written.__setitem__)
        return written

    @torch.no_grad()
    def outputs(self, prompts: Prompts) -> Tensor:
        """Of the intact model [scored token, output]."""
        return self._unembedded(self._forward(self._batch(prompts)), prompts)

    def run(self, prompts: Prompts, reference: Prompts, edges: Circuit) -> Tensor:
        """A circuit's outputs [scored token, output]."""
        return self.runs(prompts, reference, [edges])[0]

    @torch.no_grad()
    def runs(self, prompts: Prompts, reference: Prompts, circuits: Iterable[Circuit | Tensor]) -> Tensor:
        """Of circuits that share one reference run [circuit, scored token, output].

        A circuit may be given as ``self.cut(edges)``, so that reading its names is not timed.
        """
        batch = self._batch(prompts)
        replacements = self._written(self._batch(reference.answering(prompts)))
        cuts = (circuit if isinstance(circuit, Tensor) else self.cut(circuit) for circuit in circuits)
        return torch.stack([self._run(batch, replacements, cut.to(replacements)) for cut in cuts])

    def cut(self, edges: Circuit) -> Tensor:
        """True outside a circuit [reader, writer], or [reader, writer, prompt, pos] if it names tokens."""
        readers, writers = self.ends[[self.numbers[name] for name in edges]].T
        by_token = isinstance(edges, Mapping) and bool(edges)
        tokens = torch.stack(list(edges.values())) if by_token else torch.ones(len(readers), dtype=torch.bool)
        inside = torch.zeros(*self.is_edge.shape, *tokens.shape[1:], dtype=torch.bool)
        inside[readers, writers] = tokens
        return ~inside

    def _run(self, batch: _Batch, replacements: Tensor, cut: Tensor) -> Tensor:
        changes = torch.empty_like(replacements)
        formula = "rs,sptw->rptw" if cut.ndim == 2 else "rspt,sptw->rptw"

        def record(writers: slice, outputs: Tensor) -> None:
            torch.sub(replacements[writers], outputs, out=changes[writers])

        def read(readers: Readers, stream: Tensor) -> Tensor:
            earlier = slice(readers.writers)
            return torch.einsum(formula, cut[readers.numbers, earlier], changes[earlier]).add_(stream)

        return self._unembedded(self._forward(batch, read, record), batch.prompts)

    def scores(self, prompts: Prompts, reference: Prompts, metric: Metric, steps: int = 5) -> Tensor:
        """EAP-IG's estimate of cutting each edge, minus the intact run [edge, prompt]."""
        return self._scores(prompts, reference, metric, steps, kept="p")

    def scores_by_token(self, prompts: Prompts, reference: Prompts, metric: Metric, steps: int = 5) -> Tensor:
        """The part of each score that each token carries [edge, prompt, pos]."""
        return self._scores(prompts, reference, metric, steps, kept="pt")

    def mean_scores(
        self, prompts: Prompts, reference: Prompts, metric: Metric, steps: int = 5, batch_size: int = 8
    ) -> Tensor:
        """Only the mean over prompts [edge], in batches. This is the one to time."""
        batches = [slice(start, start + batch_size) for start in range(0, len(prompts), batch_size)]
        totals = (self._scores(prompts[ids], reference[ids], metric, steps, kept="") for ids in batches)
        return sum(totals) / len(prompts)

    def _scores(self, prompts: Prompts, reference: Prompts, metric: Metric, steps: int, kept: str) -> Tensor:
        """``kept`` names the axes that are not summed over: ``p`` for prompts, and ``t`` for tokens."""
        intact, other = self._batch(prompts), self._batch(reference.answering(prompts))
        changes = self._written(other).sub_(self._written(intact))
        totals = changes.new_zeros(*self.is_edge.shape, *prompts.roles.shape[: len(kept)])

        def credit(readers: Readers, gradients: Tensor) -> None:
            earlier = slice(readers.writers)
            products = torch.einsum(f"rptw,sptw->rs{kept}", gradients, changes[earlier])
            totals[readers.numbers, earlier] += products

        def read(readers: Readers, stream: Tensor) -> Tensor:
            inputs = stream.expand(readers.numbers.stop - readers.numbers.start, *stream.shape)
            inputs.register_hook(partial(credit, readers))
            return inputs

        for step in range(steps):
            embedding = other.embedding.lerp(intact.embedding, step / steps).requires_grad_()
            stream = self._forward(intact._replace(embedding=embedding), read)
            torch.autograd.grad(metric(self._unembedded(stream, prompts), prompts).sum(), embedding)
        return totals[self.is_edge] / steps
