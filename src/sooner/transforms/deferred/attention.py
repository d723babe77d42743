"""`scaled_dot_product_attention` on the queries that are read, and the keys that they see."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner._torch_private import without_torch_function
from sooner.functional.dropout import draw_seed, keep_rows
from sooner.transforms.deferred import varlen
from sooner.transforms.deferred.boundary import unpacked
from sooner.transforms.deferred.layout import Form, Geometry
from sooner.transforms.deferred.mixing import mix, pack, pad
from sooner.transforms.deferred.rows import Rows, members
from sooner.transforms.deferred.rowwise import is_ordinary
from sooner.transforms.deferred.tensor import FUNCTIONS, Deferred, map_arguments
from sooner.transforms.deferred.visibility import Group, Visibility


def _is_grouped(device: torch.device) -> bool:
    return device.type == "cpu"


@dataclass(frozen=True)
class _Attention:
    visibility: Visibility
    scale: float
    p: float
    seed: int
    has_varlen: bool

    def keys(self, queries: Rows) -> Rows:
        return self.visibility.keys(queries)

    def __call__(self, queries: Rows, bias: Tensor | None, *packed: Tensor) -> Tensor:
        mask = self.visibility.mask if bias is None else bias
        query, key, value = packed
        if self.has_varlen and bias is None and (spans := self.visibility.spans(queries)):
            return varlen.attend(query, key, value, spans, self.scale)
        if not _is_grouped(query.device):
            return self._padded(queries, mask, query, key, value)
        # On a CPU, these small products are quicker in float32 than in 16 bits.
        dtype = torch.promote_types(query.dtype, torch.float32)
        heads, key_length, keep = query.shape[1], self.visibility.sizes[2], None
        if self.p:
            keep = keep_rows(members(queries), heads * key_length, self.p, self.seed)
            keep = keep.view(-1, heads, key_length)
        plan = self.visibility.plan(queries, heads * query.shape[2])
        places = [[g.query_places for g in plan.groups], *[[g.key_places for g in plan.groups]] * 2]
        parts = [_by_group(t.to(dtype), own) for t, own in zip(packed, places, strict=True)]
        mixed = [
            self._attend(group, mask, keep, *tensors).transpose(1, 2).flatten(0, 1)
            for group, *tensors in zip(plan.groups, *parts, strict=True)
        ]
        return torch.cat(mixed).index_select(0, plan.slots).to(query.dtype)

    def _attend(
        self, group: Group, mask: Tensor | None, keep: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        query, key, value = tensors
        repeats = query.shape[1] // key.shape[1]
        options: dict[str, Any] = {"scale": self.scale, "enable_gqa": repeats > 1}
        if group.is_triangular and keep is None:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)
        if mask is not self.visibility.mask:
            bias, is_blind = _bias_of(group, mask, query.dtype)
        else:  # most layers have the same mask
            if query.dtype not in group.biases:
                with torch.inference_mode(False):
                    group.biases[query.dtype] = _bias_of(group, mask, query.dtype)
            bias, is_blind = group.biases[query.dtype]
        if keep is None:
            return F.scaled_dot_product_attention(query, key, value, bias, **options)
        if repeats > 1:
            key, value = (tensor.repeat_interleave(repeats, 1) for tensor in (key, value))
        keep = keep.index_select(0, group.query_places.flatten())
        keep = _at_keys(keep.unflatten(0, group.query_places.shape), group)
        scores = (query @ key.mT).mul_(self.scale)
        if is_blind is None:
            return (scores.add_(bias).softmax(-1) * keep @ value).div_(1 - self.p)
        # Like torch, it gives zeros to a query that sees no key.
        weights = scores.add_(bias.masked_fill(is_blind, 0)).softmax(-1)
        return (weights * (keep * ~is_blind) @ value).div_(1 - self.p)

    def _padded(self, queries: Rows, mask: Tensor | None, *packed: Tensor) -> Tensor:
        """Fused kernels draw dropout masks by position, so the rows must stay in their places."""
        (batch, length, key_length), keys = self.visibility.sizes, self.keys(queries)
        query = pad(packed[0], queries, batch, length)
        key, value = (pad(tensor, keys, batch, key_length) for tensor in packed[1:])
        device = query.device
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        state = generator.get_state()
        try:
            generator.manual_seed(self.seed)
            mixed = F.scaled_dot_product_attention(
                *(query, key, value, mask, self.p, self.visibility.is_causal),
                scale=self.scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
        finally:
            generator.set_state(state)
        return pack(mixed, queries)


def _by_group(packed: Tensor, places: list[Tensor]) -> list[Tensor]:
    slots = packed.index_select(0, torch.cat([own.flatten() for own in places]))
    parts = slots.split([own.numel() for own in places])
    return [p.unflatten(0, own.shape).transpose(1, 2) for p, own in zip(parts, places, strict=True)]


def _of_group(pairs: Tensor, group: Group) -> Tensor:
    """The group's part of what broadcasts to batch, head, query and key."""
    batch, _, queries, keys = pairs.shape
    positions = group.query_positions if queries > 1 else group.query_positions[:, :1] * 0
    index = (group.examples[:, None] * (batch > 1) * queries + positions).flatten()
    rows: Tensor = (
        pairs.transpose(1, 2).flatten(0, 1).index_select(0, index).unflatten(0, positions.shape)
    )
    return _at_keys(rows, group) if keys > 1 else rows.transpose(1, 2)


def _at_keys(rows: Tensor, group: Group) -> Tensor:
    """From example, query, head and all keys to example, head, query and the group's keys."""
    if group.keys_lead:
        return rows[..., : group.key_positions.shape[1]].transpose(1, 2)
    positions = group.key_positions[:, None, None].expand(*rows.shape[:3], -1)
    return rows.gather(3, positions).transpose(1, 2)


def _bias_of(group: Group, mask: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """What is added to the scores, and the queries that see no key, if there are any."""
    bias, sees = group.sees.new_zeros((), dtype=dtype), group.sees
    if mask is not None and mask.dtype == torch.bool:
        sees = sees & _of_group(mask, group)
    elif mask is not None:
        bias = _of_group(mask, group).to(dtype)
    bias = torch.where(sees, bias, -math.inf)
    is_blind = (bias == -math.inf).all(-1, keepdim=True)
    return bias, is_blind if is_blind.any() else None


def _miniature(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    shape = [min(size, 2) if dim in dims else size for dim, size in enumerate(tensor.shape)]
    strides = Geometry.dense(shape, Geometry.of(tensor).order).strides
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device).zero_()


def _are_regular(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    tensors = (query, key, value)
    if not all(is_ordinary(t) and t.ndim == 4 and t.numel() for t in tensors):
        return False
    if key.shape[:3] != value.shape[:3] or query.shape[0] != key.shape[0]:
        return False
    if query.shape[1] % key.shape[1] or query.device.type not in ("cpu", "cuda"):
        return False
    if mask is None:
        return True
    pairs = zip(mask.shape[::-1], (key.shape[2], *query.shape[2::-1]), strict=False)
    return is_ordinary(mask) and 2 <= mask.ndim <= 4 and all(n in (1, m) for n, m in pairs)


@FUNCTIONS.of(F.scaled_dot_product_attention)
def _attention(
    function: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    tensors = (query, key, value)
    like = next((tensor for tensor in tensors if isinstance(tensor, Deferred)), None)
    with without_torch_function():
        mask = map_arguments(unpacked, attn_mask)
        is_regular = like is not None and 0 <= dropout_p < 1 and _are_regular(*tensors, mask)
    if like is None or not is_regular:
        return function(*map(unpacked, tensors), mask, dropout_p, is_causal, **options)
    with without_torch_function():
        if mask is not None and mask.ndim < 4:
            mask = mask[(None,) * (4 - mask.ndim)]
        # Torch itself says what it accepts, and the type and the strides of its result.
        with torch.no_grad():
            small = [_miniature(tensor, (0, 2)) for tensor in tensors]
            small_mask = None if mask is None else mask[:2, :, :2, :2].contiguous()
            sample = function(*small, small_mask, dropout_p, is_causal, **options)
        shape = (*query.shape[:3], value.shape[3])
        form = Form(Geometry.dense(shape, Geometry.of(sample).order), sample.dtype)
        if mask is not None and mask.is_floating_point() and sample.dtype != query.dtype:
            mask = mask.to(sample.dtype)  # as autocast does
        sizes = (query.shape[0], query.shape[2], key.shape[2])
        visibility = Visibility.of(mask, is_causal, sizes, query, like.memory.ledger)
        scale = query.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
        has_varlen = not dropout_p and query.shape[3] == value.shape[3]
        has_varlen = has_varlen and varlen.is_usable(query.device, sample.dtype, query.shape[3])
        seed = draw_seed() if dropout_p else 0
        kernel = _Attention(visibility, scale, dropout_p, seed, has_varlen)
        return mix(kernel, form, tensors, mask if mask is not None and mask.requires_grad else None)
