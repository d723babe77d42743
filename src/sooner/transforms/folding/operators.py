"""The rules by which ATen's operators pass on the facts about their operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sooner._torch_private import TorchDispatchMode, named_arguments
from sooner._versions import open_multi_head_attention
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.transforms.folding import masks
from sooner.transforms.folding.axes import OWN, Axis, Role, Unfoldable, axis, reshaped, roles_of
from sooner.transforms.folding.flow import Facts, Flow, scalar

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"}
_VIEWS = {*_RESHAPES, "t", "transpose", "permute", "expand", "slice", "select", "unbind"}
_VIEWS |= {"split", "split_with_sizes", "view_as_real", "view_as_complex", "as_strided", "diagonal"}
_ELEMENTWISE = {"_to_copy", "clone", "copy", "masked_fill", "where", "native_dropout", "fill"}
_ELEMENTWISE |= {"gelu", "silu", "mish", "softplus", "leaky_relu", "elu", "hardswish", "hardtanh"}
_ELEMENTWISE |= {"rsub", "floor_divide", "polar", "complex", "zero", "bernoulli", "uniform"}
_ELEMENTWISE |= {"empty_like", "rand_like", "randn_like", "normal"}
# Each works along the axes that its argument `dim` names, or along all.
_ALONG = {"slice", "select", "unbind", "split", "split_with_sizes", "cat", "flip", "roll", "glu"}
_ALONG |= {"sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "logsumexp"}
_ALONG |= {"linalg_vector_norm", "cumsum", "_softmax", "_log_softmax", "gather", "any", "all"}
_FILLS = {"zeros": 0.0, "ones": 1.0, "full": None, "scalar_tensor": None, "empty": None}
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


class Operators(TorchDispatchMode):
    """Runs each operator without its randomness, and applies its rule if there is a flow."""

    def __init__(self, flow: Flow | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flow, self.is_paused = flow, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, flow = kwargs or {}, self.flow
        if self.is_paused:
            return func(*args, **kwargs)
        full_name = func.overloadpacket.__name__
        name, is_random = (
            full_name.removesuffix("_"),
            torch.Tag.nondeterministic_seeded in func.tags,
        )
        run = functools.partial(_without_randomness, name, func) if is_random else func
        if flow is None:
            return run(*args, **kwargs)
        flow.operator = name
        named = named_arguments(func, args, kwargs)
        written = named.get("out", args[0] if name != full_name and args else None)
        old = flow.of(written) if isinstance(written, Tensor) else None
        if old is not None and old.views is None:
            raise Unfoldable(f"`{full_name}` overwrites a weight, a buffer or an argument")
        operands = tensors_in((args, kwargs))
        if any(isinstance(operand, nn.Parameter) and operand.requires_grad for operand in operands):
            raise Unfoldable("it uses a trained weight that is not one of its own")
        facts = [flow.of(operand) for operand in operands]
        result = run(*args, **kwargs)
        outputs = tensors_in(result)
        _apply(flow, name, func, named, operands, facts, outputs)
        for output in outputs:
            new = flow.facts[output]
            if is_random and not new.is_activation:
                new.axes, new.fill = [axis(size, OWN) for size in output.shape], None
                flow.irregular += 1
            if old is not None:
                flow.overwrite(old, new)
            elif name in _VIEWS:
                new.views, new.fill = facts[0].views, facts[0].fill
                if new.views is not None:
                    new.views.append(new)
        flow.is_random |= is_random
        return result


def _apply(
    flow: Flow,
    name: str,
    func: Any,
    named: dict[str, Any],
    operands: list[Tensor],
    facts: list[Facts],
    outputs: list[Tensor],
) -> None:
    made = name.removeprefix("new_").removesuffix("_like")
    if made in _FILLS and not (name == "empty_like" and facts[0].is_activation):
        filled = flow.note(outputs[0], [axis(size) for size in outputs[0].shape])
        filled.fill = named.get("fill_value", named.get("s", _FILLS[made]))
    elif outputs and not any(output.numel() for output in outputs):
        for output in outputs:
            flow.note(output, [()] * output.ndim)
    elif any(operand.numel() == 0 for operand in operands) and name != "cat":
        _unknown(flow, facts, outputs)
    elif name in _RESHAPES and outputs[0].numel() == operands[0].numel():
        axes, cut = reshaped(facts[0].axes, outputs[0].shape)
        flow.consume(tuple(cut))
        _view(flow, facts[0], axes, outputs[0])
    elif name in ("t", "transpose", "permute"):
        order = list(named.get("dims", range(operands[0].ndim)))
        if name != "permute" and order:
            first, second = named.get("dim0", 0), named.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        _view(flow, facts[0], [facts[0].axes[dim] for dim in order], outputs[0])
    elif name in ("expand", "repeat"):
        _repeat(flow, facts[0], operands[0], outputs[0])
    elif name == "slice" and outputs[0].shape == operands[0].shape:
        _view(flow, facts[0], facts[0].axes, outputs[0])
    elif name in _PRODUCTS:
        _product(flow, facts, _PRODUCTS[name], named, outputs[0])
    elif name in _ELEMENTWISE or torch.Tag.pointwise in func.tags:
        _elementwise(flow, name, func, named, outputs)
    elif name == "_softmax" and roles_of(*facts[0].axes[-1:]) and _is_last(named, outputs[0]):
        _softmax(flow, facts[0], outputs[0])
    elif name in _ALONG:
        dims = named.get("dim", named.get("dims"))
        pairs = [(f, t) for f, t in zip(facts, operands, strict=True) if t.numel()]
        _along(flow, [f for f, _ in pairs] or facts, dims, outputs)
    elif name == "stack":
        axes = flow.aligned([(own, own.axes) for own in facts])
        axes.insert(named["dim"] % outputs[0].ndim, ())
        flow.note(outputs[0], axes, *facts)
    elif name in ("embedding", "index") and len(facts) == 2 and facts[0].is_constant:
        _look_up(flow, facts, named, operands[1], outputs[0])
    else:
        _on_last_axes(flow, name, named, facts, outputs)


def _without_randomness(name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """So that two calls can be compared, in whatever shapes."""
    if name == "native_dropout":
        return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
    return map_tensors(lambda tensor: tensor.fill_(1), func(*args, **kwargs))


def _is_last(named: dict[str, Any], tensor: Tensor) -> bool:
    return named["dim"] in (-1, tensor.ndim - 1)


def _unknown(flow: Flow, facts: list[Facts], outputs: list[Tensor]) -> None:
    if any(own.is_activation for own in facts):
        raise Unfoldable(f"`{flow.operator}` may mix positions outside of attention")
    flow.consume(*(own for operand in facts for own in operand.axes))
    flow.irregular += not all(own.is_constant for own in facts)
    for output in outputs:
        flow.note(output, [()] * output.ndim, *facts)


def _view(flow: Flow, old: Facts, axes: Sequence[Axis], output: Tensor) -> None:
    """A premise is about keys, so it holds for as long as they stay on the last axis."""
    new = flow.note(output, axes, old)
    for premise, value in old.known.items():
        kept = 2 if premise.argument < 0 else 1
        if new.axes[-kept:] == old.axes[-kept:]:
            new.known[premise] = value


def _repeat(flow: Flow, old: Facts, operand: Tensor, output: Tensor) -> None:
    added = output.ndim - operand.ndim
    before = zip([()] * added + old.axes, (*[1] * added, *operand.shape), output.shape, strict=True)
    _view(flow, old, [axis(size // own_size) + own for own, own_size, size in before], output)
    if not old.is_activation and old.axes[-1:] == flow.facts[output].axes[-1:]:
        flow.facts[output].known = dict(old.known)


def _known(facts: Facts, tensor: Tensor) -> masks.Known:
    is_table = facts.is_constant and facts.fill is None and tensor.ndim > 1
    return masks.premises_of_constant(tensor) if is_table else facts.known


def _elementwise(
    flow: Flow, name: str, func: Any, named: dict[str, Any], outputs: list[Tensor]
) -> None:
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    facts = {key: flow.of(tensor) for key, tensor in tensors.items()}
    axes = flow.aligned([(own, own.axes) for own in facts.values()]) if facts else []
    new, *_ = (flow.note(output, axes, *facts.values()) for output in outputs)
    if new.is_constant:
        fills = [own.fill for own in facts.values()]
        new.fill = fills[0] if name in ("_to_copy", "clone") else None
        return
    if torch.Tag.nondeterministic_seeded in func.tags and name != "native_dropout":
        return
    has_keys = roles_of(*axes[-1:]) == [Role.KEY] or not new.is_activation
    known = {
        key: _known(own, tensors[key]) if has_keys else own.known for key, own in facts.items()
    }
    fills_by_key = {key: _fill(facts[key], tensor) for key, tensor in tensors.items()}
    numbers = {k: v for k, v in named.items() if k in ("other", "value") and k not in tensors}
    for premise in {premise for own in known.values() for premise in own}:
        values = {key: known[key].get(premise, fills_by_key[key]) for key in tensors} | numbers

        def evaluate(values: dict[str, Any] = values) -> Any:
            scalars = {key: scalar(values[key], tensor) for key, tensor in tensors.items()}
            return _call(func, named | scalars)

        ordered = [values[key] for key in named if key in values]
        if named.get("alpha", 1) == 1 and not outputs[0].is_complex():
            value = masks.outcome(name, premise, ordered, evaluate)
            if value is not None and not math.isnan(value):
                new.known[premise] = value


def _call(func: Any, named: dict[str, Any]) -> Any:
    first, *rest = named
    return func(named[first], **{key: named[key] for key in rest})


def _fill(facts: Facts, tensor: Tensor) -> float | None:
    """A number that the block has put into a tensor counts as known, but a weight does not."""
    is_number = facts.is_constant and tensor.ndim == 0 and not tensor.is_complex()
    return float(tensor) if is_number and not tensor.requires_grad else facts.fill


def _along(flow: Flow, facts: list[Facts], dims: Any, outputs: list[Tensor]) -> None:
    count = len(facts[0].axes)
    dims = [dims] if isinstance(dims, int) else dims or range(count)
    dims = {dim % count for dim in dims if count}
    flow.consume(*(own.axes[dim] for own in facts for dim in dims))
    axes = flow.aligned(
        [(f, [() if dim in dims else own for dim, own in enumerate(f.axes)]) for f in facts]
    )
    left = [own for dim, own in enumerate(axes) if dim not in dims]
    for output in outputs:
        flow.note(output, axes if output.ndim == count else left, *facts)


def _on_last_axes(
    flow: Flow, name: str, named: dict[str, Any], facts: list[Facts], outputs: list[Tensor]
) -> None:
    """Operators that mix the last axes of their first operand, with weights that have no others."""
    counts = {"gemm_4bit": 1, "view_as_complex": 2, "view_as_real": 0, "tril": 2, "triu": 2}
    counts["constant_pad_nd"] = len(named.get("pad", ())) // 2
    count = len(named["normalized_shape"]) if "normalized_shape" in named else counts.get(name)
    if count is None or not all(own.is_constant for own in facts[1:]):
        _unknown(flow, facts, outputs)
        return
    kept = facts[0].axes[: len(facts[0].axes) - count]
    flow.consume(*facts[0].axes[len(kept) :])
    for output in outputs:
        flow.note(output, kept + [()] * (output.ndim - len(kept)), *facts)


def _look_up(
    flow: Flow, facts: list[Facts], named: dict[str, Any], index: Tensor, output: Tensor
) -> None:
    indices = named["indices"]
    if index.dtype == torch.bool or (isinstance(indices, list) and len(indices) > 1):
        _unknown(flow, facts, [output])
    else:
        flow.note(output, facts[1].axes + [()] * (output.ndim - index.ndim), *facts)


def _softmax(flow: Flow, scores: Facts, output: Tensor) -> None:
    role = _key_role(flow, scores.axes[-1])
    hiding = {premise for premise, value in scores.known.items() if masks.is_low(value)}
    flow.attends(role, hiding)
    flow.has_finite_mask = True
    flow.note(output, scores.axes, scores).known = dict.fromkeys(hiding, 0.0)


def _key_role(flow: Flow, keys: Axis) -> Role:
    role = keys[0].role
    if len(keys) > 1 or role not in (Role.KEY, Role.MEMORY):
        flow.consume(keys)
    assert role is not None
    return role


def _as_keys(own: Axis) -> Axis:
    return axis(own[0].size, Role.KEY) if own == axis(own[0].size, Role.POSITION) else own


def _matmul(flow: Flow, left: Facts, right: Facts) -> Facts:
    *batch, rows, inner = left.axes
    *other_batch, other_inner, columns = right.axes
    if columns and Role.POSITION in roles_of(rows):
        columns = _as_keys(columns)
    if roles_of(inner) and right.is_activation and other_inner and inner == _as_keys(other_inner):
        hiding = {premise for premise, value in left.known.items() if value == 0}
        flow.attends(_key_role(flow, inner), hiding)
    else:
        flow.consume(inner, other_inner)
    axes = flow.aligned([(left, [*batch, rows, ()]), (right, [*other_batch, (), columns])])
    if len(roles := roles_of(*axes)) > len(set(roles)):
        flow.consume(*axes)
    is_activation = left.is_activation or right.is_activation
    flow.irregular += is_activation and not all(
        f.is_activation or f.is_constant for f in (left, right)
    )
    return Facts(axes, is_activation, left.is_constant and right.is_constant)


def _product(
    flow: Flow, facts: list[Facts], first: int, named: dict[str, Any], output: Tensor
) -> None:
    terms = [_matmul(flow, facts[first], facts[first + 1]), *facts[:first]]
    new = flow.note(output, flow.aligned([(term, term.axes) for term in terms]), *terms)
    if first and named["beta"] == 1 and roles_of(*new.axes[-1:]):
        added = _known(facts[0], named["self"])
        new.known = {premise: value for premise, value in added.items() if masks.is_low(value)}


class Attention(TorchFunctionMode):
    """Takes `scaled_dot_product_attention` as one operator, since its kernels differ by device."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return open_multi_head_attention(*args, **(kwargs or {}))
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self._operators.is_paused = True
        try:
            return self._attend(*args, **(kwargs or {}))
        finally:
            self._operators.is_paused = False

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        output = F.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, **options
        )
        if (flow := self._operators.flow) is None:
            return output
        flow.operator = "scaled_dot_product_attention"
        flow.is_random |= dropout_p > 0
        queries, keys, values = map(flow.of, (query, key, value))
        if options.get("enable_gqa"):
            flow.consume(keys.axes[-3], values.axes[-3])
            keys, values = (
                Facts([*f.axes[:-3], (), *f.axes[-2:]], f.is_activation, f.is_constant)
                for f in (keys, values)
            )
        turned = [*keys.axes[:-2], keys.axes[-1], keys.axes[-2]]
        weights = _matmul(flow, queries, Facts(turned, keys.is_activation, keys.is_constant))
        if attn_mask is not None:
            mask = flow.of(attn_mask)
            weights.axes = flow.aligned([(weights, weights.axes), (mask, mask.axes)])
            is_bool = attn_mask.dtype == torch.bool
            flow.has_finite_mask |= not is_bool
            for premise, entry in _known(mask, attn_mask).items():
                if entry == 0 if is_bool else masks.is_low(entry):
                    weights.known[premise] = 0.0
            flow.irregular += 1
        if is_causal:
            weights.known[masks.LATER] = 0.0
            flow.roles[OWN].add(Role.POSITION)
        if not values.is_activation:
            flow.consume(weights.axes[-1])
        mixed = _matmul(flow, weights, values)
        flow.note(output, mixed.axes, mixed)
        return output
