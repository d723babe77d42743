"""Binds an ordered list of methods to one model and one optimizer."""

import copy
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sooner._torch_private import compiled_module
from sooner.distributed.collectives import is_distributed
from sooner.distributed.reducer import Exchange
from sooner.errors import ConfigError
from sooner.graph.examples import readings_of, trace_example
from sooner.optim.accelerate import renew_step, unprepared
from sooner.optim.optimizers import OptimizerWrapper, parameters_of, require_optimizer
from sooner.runtime.budget import Budget
from sooner.runtime.method import Method
from sooner.runtime.origin import Origin
from sooner.runtime.passes import ForwardPasses
from sooner.runtime.sharding import unfit_for_shards
from sooner.runtime.state import StateCarrier
from sooner.runtime.steps import Steps
from sooner.runtime.support import refuse_unsupported
from sooner.runtime.surgery import replace_modules
from sooner.runtime.workers import Workers
from sooner.shards import sharded_modules

_boosted: "weakref.WeakKeyDictionary[nn.Module | Optimizer, weakref.ref[Runtime]]" = (
    weakref.WeakKeyDictionary()
)


def runtime_of(optimizer: Optimizer) -> "Runtime | None":
    """The engine of this optimizer, or of one that it wraps."""
    if optimizer in _boosted:
        return _boosted[optimizer]()
    return runtime_of(optimizer.optimizer) if isinstance(optimizer, OptimizerWrapper) else None


class Runtime:
    """`model` may be None for methods that need nothing but the optimizer."""

    def __init__(
        self,
        model: nn.Module | None,
        optimizer: Optimizer,
        methods: Iterable[Method],
        *,
        total_steps: int | None = None,
        total_seconds: float | None = None,
        pretrained: bool | None = None,
        example: Any = None,
        seed: int = 0,
        bucket_starts: int | Sequence[int] | None = None,
    ) -> None:
        require_optimizer(optimizer)
        self._given_optimizer, optimizer = optimizer, unprepared(optimizer)
        self.workers, self.exchange = Workers(self), Exchange(self, bucket_starts)
        self.compiled_by_user = False
        self.model = None if model is None else self._unwrap(model)
        self.optimizer = optimizer
        self.is_sharded = self.model is not None and bool(sharded_modules(self.model))
        for module in sharded_modules(self.network) if self.is_sharded else ():
            module.reshard()
        self._check_pair()
        if example is not None and self.model is not None:
            readings_of(example, self.model)
        self.example, self.seed = example, seed
        self.budget, self.origin = Budget(total_steps, total_seconds), Origin(self, pretrained)
        self.updated = False
        self.calls_per_update = 1
        # An object that served an earlier run stays with that run.
        fresh = (copy.copy(m) if hasattr(m, "engine") else m for m in methods)
        ordered = sorted(fresh, key=lambda method: method.stage)
        # Methods that take no part, with the reasons.
        self.left_out = unfit_for_shards(ordered) if self.is_sharded else {}
        self.methods = [method for method in ordered if method.name not in self.left_out]
        self._freezers = [method for method in self.methods if method.freezes]
        self.passes = ForwardPasses(self)
        # `cleanup` runs on `remove()`. `rollback`, for surgery, runs only if set-up fails.
        self.cleanup = ExitStack()
        with ExitStack() as self.rollback:
            try:
                self._set_up()
            except BaseException:
                self.cleanup.close()
                raise
            self.rollback.pop_all()
        self.example = None

    def _unwrap(self, model: nn.Module) -> nn.Module:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"Expected a torch.nn.Module, got {type(model).__name__}. "
                "The order is boost(model, optimizer)."
            )
        if isinstance(model, DistributedDataParallel):
            self.workers.attached = model
            return self._unwrap(model.module)
        if (inner := compiled_module(model)) is not None:
            self.compiled_by_user = True
            return self._unwrap(inner)
        refuse_unsupported(model)
        return model

    def _check_pair(self) -> None:
        for kind, target in (("optimizer", self.optimizer), ("model", self.model)):
            if target is not None and target in _boosted:
                raise ConfigError(
                    f"This {kind} is already boosted. Call remove() on the earlier run first."
                )
        if self.model is not None and not self.optimized_parameters():
            raise ConfigError(
                f"The optimizer holds no parameter of this {type(self.model).__name__}, so it "
                "belongs to another model. Build it from model.parameters()."
            )

    def _set_up(self) -> None:
        for target in (self.optimizer, self.model):
            if target is not None:
                _boosted[target] = weakref.ref(self)
                self.cleanup.callback(_boosted.pop, target, None)
        for method in self.methods:
            method.engine = self
            method.applied, method.detail = Method.applied, Method.detail
            method.set_up()
        self.exchange.set_up()
        self.cleanup.callback(renew_step, self._given_optimizer)
        self.steps = Steps(self)
        renew_step(self._given_optimizer)
        StateCarrier(self)
        if self.model is None:
            return
        forward = self.model.forward
        self.passes.hook(self.model)
        # Workers probe together, and a model in evaluation mode is not what will be trained.
        must_wait = is_distributed() or not self.model.training
        watched = any(method.watches_forward for method in self.methods)
        if self.example is not None and watched and not must_wait:
            inputs, trace = trace_example(self.model, forward, self.example)
            probe = self.passes.probe(forward, inputs)
            probe.trace = trace
            self.passes.prepare(probe)

    @property
    def updates(self) -> int:
        return self.budget.updates

    def count_update(self) -> None:
        followers = [method for method in self.methods if method.follows_budget]
        self.budget.count_update(
            self.workers.agree_between_passes, any(m.applied for m in followers)
        )
        self.updated = True

    @property
    def network(self) -> nn.Module:
        """The model, for methods that cannot work without one."""
        if self.model is None:
            raise ConfigError("This method needs the model. Add it through sooner.boost.")
        return self.model

    def optimized_parameters(self) -> dict[nn.Parameter, str]:
        """The model's parameters that the optimizer holds, with names, in registration order."""
        held = set(parameters_of(self.optimizer))
        return {p: name for name, p in self.network.named_parameters() if p in held}

    def trained_parameters(self) -> dict[nn.Parameter, str]:
        """Those of `optimized_parameters` that the user has not frozen."""
        return {p: name for p, name in self.optimized_parameters().items() if p.requires_grad}

    def operate(self, name: str, replacements: Mapping[nn.Module, nn.Module]) -> None:
        """Surgery, for method `name`. Undone if set-up fails, but not by `remove()`."""
        if replacements and self.workers.attached is not None:
            raise ConfigError(
                f"{name} replaces layers, which DistributedDataParallel would not notice. "
                "Call boost first, then wrap the model."
            )
        replace_modules(self.network, self.optimizer, replacements, self.rollback)

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        return [p for method in self._freezers for p in method.frozen_parameters()]
