"""Which family of networks a model belongs to, judged by what it computes."""

import math
from dataclasses import dataclass
from typing import Self

from sooner.profile.roles import norm_layers, weights_in
from sooner.profile.trace import Trace
from sooner.profile.weights import linear_maps

_RECURRENT = ("lstm", "gru", "rnn_")
_FUSED_ATTENTION = ("scaled_dot_product", "flex_attention", "flash_attn", "_flash_attn")
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}


@dataclass(frozen=True)
class Architecture:
    # Whether 2-D convolutions are most of the arithmetic.
    is_convolutional: bool
    is_transformer: bool
    # Whether all of its products are linear layers, with no attention between them.
    is_perceptron: bool
    has_norms: bool
    # Whether it looks its inputs up in an embedding.
    reads_tokens: bool
    # Whether it looks up one text, and ends in a value for each entry of that vocabulary.
    predicts_its_tokens: bool
    # Whether it has a single 2-D convolution, as a model that cuts images into patches does.
    reads_patches: bool
    # Whether its last layer gives a value for each pixel.
    is_dense: bool
    # Whether those pixels are its input's: so in a denoiser, but in neither half of a GAN.
    keeps_image_size: bool
    # Of one forward pass.
    flops: int

    @property
    def is_language_model(self) -> bool:
        return self.is_transformer and self.reads_tokens

    @property
    def is_vision_transformer(self) -> bool:
        return self.is_transformer and self.reads_patches and not self.reads_tokens

    @classmethod
    def of(cls, trace: Trace) -> Self:
        weights, names = weights_in(trace), {op.name for op in trace.ops}
        flops = sum(weight.flops for weight in weights.values())
        in_kernels = sum(weight.flops for p, weight in weights.items() if p.dim() == 4)
        is_feedforward = not any(name.startswith(_RECURRENT) for name in names)
        attends = any(name.startswith(_FUSED_ATTENTION) for name in names) or (
            any(op.name == "softmax" and len(op.shape) > 2 for op in trace.ops)
            and any(op.name in _PRODUCTS and len(op.activations) > 1 for op in trace.ops)
        )
        convolves = any(name.startswith("conv") for name in names)
        heads = [op for op, p, _ in linear_maps(trace) if weights[p].is_head and p.dim() == 4]
        inputs = {s.shape[2:] for op in trace.ops for s in op.inputs if s.name == "input"}
        sizes = [op.shape[2:] for op in heads if math.prod(op.shape[2:]) > 1]
        lookups = [op for op in trace.ops if op.name == "embedding" and op.from_input]
        tables = [s for op in lookups for s in op.inputs if s.parameter is not None]
        widths = {op.shape[-1:] for op, p, _ in linear_maps(trace) if weights[p].is_head}
        return cls(
            is_convolutional=is_feedforward and 2 * in_kernels > flops,
            is_transformer=is_feedforward and attends,
            is_perceptron=is_feedforward and not attends and not convolves,
            has_norms=bool(norm_layers(trace)),
            reads_tokens=bool(lookups),
            predicts_its_tokens=len(tables) == 1 and tables[0].shape[:1] in widths,
            reads_patches=sum(op.name == "conv2d" and op.from_input for op in trace.ops) == 1,
            is_dense=bool(sizes),
            keeps_image_size=not inputs.isdisjoint(sizes),
            flops=flops,
        )
