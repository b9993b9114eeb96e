"""A model's layers, cut so that each head can read a residual stream of its own.

A norm is a scale for each token and then a fixed affine map. That map is folded into the heads' weights, so
a reader costs one product and one scale. Under LayerNorm no reader sees a vector's mean, so every stream
and every write is kept without it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from interp_icl.engine.edges.tokens import Rows
from interp_icl.engine.fast.blocks import unembed
from interp_icl.engine.readouts import Outputs
from interp_icl.engine.writes import norm_after_attention
from interp_icl.models.anatomy import UnsupportedError, head_counts, projection, weight_like
from interp_icl.models.kernels import frozen_linear
from interp_icl.models.small import rotated
from interp_icl.models.weights import affine_map
from interp_icl.results.graph import Graph


class Norm(NamedTuple):
    """``norm(x) = gain * x * scale(x) + bias``, after centring. With no ``epsilon`` there is no norm."""

    gain: Tensor
    bias: Tensor
    epsilon: float | None
    centres: bool

    @classmethod
    def of(cls, bridge: Any, like: Tensor) -> "Norm":
        """Read by running it, since each family stores its gain in another way."""
        module = getattr(bridge, "original_component", bridge)
        ones = torch.ones_like(like)
        if module is None or isinstance(module, nn.Identity):
            return cls(ones, 0 * ones, None, False)
        bias = module(0 * ones).to(like)
        centres = bool(torch.allclose(module(ones).to(like), bias, atol=1e-3))
        probe = 1e3 * ones.where(torch.arange(len(like), device=like.device) % 2 == 0, -ones)
        probe = probe - probe.mean() if centres else probe
        gain = (module(probe).to(like) - bias) * probe.square().mean().sqrt() / probe
        return cls(
            gain, bias, getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-5), centres
        )

    def scale(self, stream: Tensor) -> Tensor:
        """[..., 1]"""
        if self.epsilon is None:
            return torch.ones_like(stream[..., :1])
        mean_square = torch.linalg.vector_norm(stream, dim=-1, keepdim=True).square() / stream.shape[-1]
        return (mean_square + self.epsilon).rsqrt()

    def shrinking(self, scale: Tensor) -> Tensor:
        """The gradient of the log of ``scale`` is minus this times the stream."""
        return scale.square() / len(self.gain) if self.epsilon else torch.zeros_like(scale)

    def centred(self, stream: Tensor) -> Tensor:
        return stream - stream.mean(-1, keepdim=True) if self.centres else stream


class Layer:
    """One block.

    Attributes:
        weight, bias: The folded maps of all query heads, then key heads, then value heads [unit, width, ...].
        units: The unit behind each head's q, k and v [head, 3].
        writing: Each head's output matrix [head, head width, width].
    """

    def __init__(self, model: Any, number: int, heads: int) -> None:
        block, like = model.blocks[number], weight_like(model).new_zeros(model.cfg.d_model)
        self.number, self.block = number, block
        self._attention = block.attn.original_component
        self.norm = Norm.of(getattr(block, "ln1", None), like)
        maps = [affine_map(projection(model, (site, number)), like) for site in "qkv"]
        weight = torch.cat([matrix.to(like) for matrix, _ in maps])
        bias = torch.cat(
            [like.new_zeros(len(matrix)) if shift is None else shift.to(like) for matrix, shift in maps]
        )
        head_width = len(maps[0][0]) // heads
        self.bias = (bias + weight @ self.norm.bias).view(-1, 1, head_width)
        self.weight = (weight * self.norm.gain).view(-1, head_width, len(like))
        shared = (len(self.weight) - heads) // 2
        self.groups = torch.arange(heads, device=like.device) // (heads // shared)
        queries = torch.arange(heads, device=like.device)
        self.units = torch.stack([queries, heads + self.groups, heads + shared + self.groups], 1)
        output, output_bias = affine_map(block.attn.o, like)
        self.writing = self.norm.centred(output.to(like).T).contiguous().view(heads, head_width, -1)
        self._writing_bias = None if output_bias is None else self.norm.centred(output_bias.to(like))

    def read(self, stream: Tensor) -> Tensor:
        """Every head's q, k and v [head, 3, row, width] from one stream [row, width]."""
        scaled = stream * self.norm.scale(stream)
        units = frozen_linear(scaled, self.weight.flatten(0, 1), self.bias.flatten())
        by_unit = units.unflatten(1, (len(self.weight), -1)).transpose(0, 1)
        return by_unit.index_select(0, self.units.flatten()).unflatten(0, (-1, 3))

    def positioned(self, qkv: Tensor, rows: Rows) -> list[Tensor]:
        """The queries, keys and values as attention takes them, each [head, row, width]."""
        q, k, v = qkv.unbind(1)
        for_queries, for_keys = (getattr(self._attention, name, None) for name in ("q_norm", "k_norm"))
        if for_queries is not None and for_keys is not None:
            q, k = (
                getattr(norm, "original_component", norm)(x) for norm, x in ((for_queries, q), (for_keys, k))
            )
        if rows.angles is not None and getattr(self._attention, "use_rope", True):
            q, k = rotated(q, *rows.angles), rotated(k, *rows.angles)
        return [q, k, v]

    def write(self, z: Tensor) -> Tensor:
        """What all heads add to the stream together [row, width]."""
        return frozen_linear(z.transpose(0, 1).flatten(1), self.writing.flatten(0, 1).T, self._writing_bias)

    def mlp(self, stream: Tensor) -> Tensor:
        """What the MLP adds to the stream [row, width]."""
        norm = getattr(self.block, "ln2", None) or self.block.ln1
        output = self.block.mlp(norm(stream[None]))
        return self.norm.centred((output[0] if isinstance(output, tuple) else output)[0].to(stream))


class Trace(NamedTuple):
    """What one layer held in an ordinary pass. The last layer's MLP has only the scored rows."""

    stream: Tensor
    qkv: Tensor
    keys_and_values: list[Tensor]
    z: Tensor
    mlp_input: Tensor
    mlp_output: Tensor


class Network:
    def __init__(self, model: Any) -> None:
        self.model, self.graph = model, graph_of(model)
        self.layers = [Layer(model, number, heads) for number, heads in enumerate(self.graph.heads)]
        self.centred = self.layers[0].norm.centred

    def forward(self, embedded: Tensor, rows: Rows, given: list[list[Tensor]]) -> tuple[Tensor, list[Trace]]:
        """An ordinary pass: the final stream at the scored rows, and each layer's trace.

        Args:
            given: For each layer, the other tokens' keys and values [key-value head, token, width], if any.
        """
        stream, traces = embedded, []
        for layer, of_others in zip(self.layers, given, strict=True):
            qkv = layer.read(stream)
            positioned = layer.positioned(qkv, rows)
            z = rows.attend(
                layer.number, positioned, [part.index_select(0, layer.groups) for part in of_others]
            )
            needed = rows.scored if layer is self.layers[-1] else slice(None)
            middle = stream[needed] + layer.write(z[:, needed])
            before_mlp = stream[needed] if self.graph.is_parallel else middle
            mlp_input = before_mlp.view_as(before_mlp)  # a node of its own for autograd
            mlp_output = layer.mlp(mlp_input) if self.graph.has_mlps else torch.zeros_like(middle)
            traces.append(Trace(stream, qkv, positioned[1:], z, mlp_input, mlp_output))
            stream = middle + mlp_output
        return stream, traces

    def outputs(self, final: Tensor) -> Outputs:
        """For one final stream [scored row, width], or several."""
        return unembed(self.model, final.view(-1, *final.shape[-2:]), whole=final.requires_grad)


def graph_of(model: Any) -> Graph:
    """The model's graph. A model whose stream is not a sum of its heads and MLPs is refused."""
    name, block = model.cfg.architecture, model.blocks[0]
    if not all(head_counts(model)):
        raise UnsupportedError(f"Circuits need attention in every layer, and {name} is a hybrid.")
    if norm_after_attention(block) is not None:
        raise UnsupportedError(
            f"{name} normalises the sum of a layer's heads, so one head has no write of its own for an edge "
            "to carry. Use patch_paths."
        )
    if getattr(block.attn.original_component, "sinks", None) is not None:
        raise UnsupportedError(f"Circuits cannot be run with the attention sinks of {name}. Use patch_paths.")
    if any(weight.device != weight_like(model).device for weight in model.original_model.parameters()):
        raise UnsupportedError("Circuits need the whole model on one device, with no part offloaded.")
    if weight_like(model).element_size() < 4:
        raise UnsupportedError("An edge carries a small difference, which half precision loses. Use float32.")
    has_mlps = not model.cfg.attn_only
    return Graph(tuple(head_counts(model)), has_mlps, has_mlps and bool(model.cfg.parallel_attn_mlp))
