"""Gives the optimizer only those rows of an embedding table that have ever had a gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim

from sooner._torch_private import has_step_hooks, is_being_transformed, unhooked_state
from sooner.optim.optimizers import Group, innermost, override
from sooner.profile.profile import Profile
from sooner.runtime.events import Update
from sooner.runtime.technique import Stage
from sooner.transforms.base import Choice, Transform
from sooner.transforms.table_rows import LookUp, TableGradient, UsedRows

# In each, a row without gradient or state is only multiplied by a number.
_OPTIMIZERS = (optim.AdamW, optim.Adam, optim.SGD, optim.RMSprop)
_LEAST_ELEMENTS = 1 << 20
# Beyond this share of the rows, moving them out and back costs more than it saves.
_MOST_USED = 0.25


class EmbeddingTables(Transform):
    """The other rows have no momentum, so their update is weight decay alone."""

    name = "embedding_tables"
    stage = Stage.RUNTIME
    speeds_up_passes = False

    def choose(self, profile: Profile) -> Choice:
        least, tables = _LEAST_ELEMENTS if self.must_pay else 1, {}
        for op in profile.trace.ops:
            for source in op.inputs:
                if (weight := source.parameter) is not None and op.name.startswith("embedding"):
                    is_only_read = all(user.name.startswith("embedding") for user in source.users)
                    if is_only_read and source.size >= least and weight.requires_grad:
                        tables[weight] = op.module
        layers = [
            layer
            for weight, layer in tables.items()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.weight is weight
            if not layer.sparse
        ]
        if not layers:
            return self.off("the model trains no large, dense table that it only looks rows up in")
        if profile.device.type != "cpu":
            return self.off(
                f"finding the rows would make the host wait for the {profile.device.type} device"
            )
        if self.context.is_sharded:
            return self.off("FSDP2 shards the tables")
        weights = {layer.weight for layer in layers}
        if not any(
            _only_decays(optimizer, group) and not weights.isdisjoint(group["params"])
            for optimizer in map(innermost, self.context.optimizers)
            for group in optimizer.param_groups
        ):
            return self.off("the optimizer moves rows that have no gradient")
        return Choice(True, f"{sum(map(len, weights)):,} rows", profile.names_of(layers))

    def apply(self, choice: Choice) -> None:
        self._tables: dict[int, _Table] = {}
        for layer in map(self.context.model.get_submodule, choice.places):
            assert isinstance(layer.weight, nn.Parameter)
            table = self._tables[id(layer.weight)] = _Table(layer.weight)
            if type(layer).forward is nn.Embedding.forward and "forward" not in unhooked_state(
                layer
            ):
                self.intercept(layer, functools.partial(table.around, layer))
        self.listen(self.context.wrappers.on_step, self._before_step)
        self.undo.callback(self._tables.clear)

    def _before_step(self, update: Update, optimizer: optim.Optimizer) -> None:
        """A hook on the step has to see the tables themselves."""
        if has_step_hooks(optimizer) or getattr(optimizer, "grad_scale", None) is not None:
            return
        for group in optimizer.param_groups:
            keys = self._tables.keys() & map(id, group["params"])
            if keys and _only_decays(optimizer, group):
                parts = {key: self._tables[key].take_rows(update, optimizer) for key in keys}
                override(update.scope, group, params=[parts.get(id(p), p) for p in group["params"]])


def _only_decays(optimizer: optim.Optimizer, group: Group) -> bool:
    if type(optimizer) not in _OPTIMIZERS or group["differentiable"] or group.get("eps") == 0:
        return False
    return not group["weight_decay"] or bool(group.get("decoupled_weight_decay"))


class _Table:
    def __init__(self, weight: nn.Parameter) -> None:
        self._weight, self._gradient, self._used = weight, TableGradient(), UsedRows(weight)
        self._is_full = False

    def around(self, layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or len(args) != 1 or is_being_transformed():
            return forward(*args, **kwargs)
        weight, indices = layer.weight, args[0]
        has_options = layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse
        is_usual = weight is self._weight and weight.is_cpu and weight.dtype.itemsize >= 4
        if has_options or not is_usual or type(indices) is not Tensor or indices.is_nested:
            return forward(indices)
        return LookUp.apply(weight, indices, layer.padding_idx, self._gradient)  # type: ignore[no-untyped-call]

    def take_rows(self, update: Update, optimizer: optim.Optimizer) -> Tensor:
        """What stands for the table in this step: its used rows, and a last one of ones."""
        weight, gradient, used = self._weight, self._weight.grad, self._used
        if self._is_full or gradient is None or gradient.is_sparse or len(weight) != len(used.mask):
            return weight
        state = optimizer.state.get(weight, {})
        by_rows = {key: own for key, own in state.items() if getattr(own, "ndim", 0)}
        tensors = [weight, gradient, *by_rows.values()]
        if weight.dtype not in (torch.float32, torch.float64) or not all(
            own.is_cpu and own.is_contiguous() and own.shape == weight.shape for own in tensors
        ):
            return weight
        used.add(self._gradient.rows_in(gradient), by_rows)
        rows = used.mask.nonzero()[:, 0]
        self._is_full = len(rows) > _MOST_USED * len(weight)
        if self._is_full:
            return weight
        part = _taken(weight, rows, 1)
        part.grad = _taken(gradient, rows, 0)
        optimizer.state[part] = state | {key: _taken(own, rows, 0) for key, own in by_rows.items()}
        update.scope.callback(self._put_back, optimizer, part, rows)
        return part

    @torch.no_grad()
    def _put_back(self, optimizer: optim.Optimizer, part: Tensor, rows: Tensor) -> None:
        weight, by_rows = self._weight, {}
        if (decay := part[-1, 0].item()) != 1:
            weight.mul_(decay)
        weight.index_copy_(0, rows, part[:-1])
        for key, value in optimizer.state.pop(part).items():
            state = optimizer.state[weight]
            if getattr(value, "ndim", 0):
                whole = torch.zeros_like(weight) if state.get(key) is None else state[key]
                value = by_rows[key] = whole.index_copy_(0, rows, value[:-1])
            state[key] = value
        self._used.seal(by_rows)


def _taken(table: Tensor, rows: Tensor, last: float) -> Tensor:
    part = table.new_empty(len(rows) + 1, table.shape[1])
    torch.index_select(table.detach(), 0, rows, out=part[:-1])
    part[-1] = last
    return part
