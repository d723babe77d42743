"""What the runtime and the methods need to know about optimizers."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from sooner.shards import local, norms

Group = dict[str, Any]

_ADDS_DECAY_TO_GRADIENT = (
    *(optim.SGD, optim.ASGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
)
_wrapped: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class OptimizerWrapper(Optimizer):
    """An optimizer whose groups, state and checkpoints are those of the one it wraps.

    They are looked up on every access, since `load_state_dict` replaces the objects.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        require_optimizer(optimizer)
        # Creates the hook tables that `Optimizer.__init__` would, without groups of its own.
        self.__setstate__({"optimizer": optimizer})

    optimizer: Optimizer

    def __getstate__(self) -> dict[str, Any]:
        hidden = ("_", "step")
        return {name: value for name, value in vars(self).items() if not name.startswith(hidden)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _wrapped.add(self.optimizer)

    @property
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.optimizer.defaults = defaults

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self.optimizer.step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def register_state_dict_pre_hook(self, hook: Any, prepend: bool = False) -> Any:
        return self.optimizer.register_state_dict_pre_hook(hook, prepend)

    def register_state_dict_post_hook(self, hook: Any, prepend: bool = False) -> Any:
        return self.optimizer.register_state_dict_post_hook(hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Any, prepend: bool = False) -> Any:
        return self.optimizer.register_load_state_dict_pre_hook(hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Any, prepend: bool = False) -> Any:
        return self.optimizer.register_load_state_dict_post_hook(hook, prepend)


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}. "
            "Build the optimizer first, and pass that object."
        )


def is_wrapped(optimizer: Optimizer) -> bool:
    return optimizer in _wrapped


def innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, OptimizerWrapper):
        optimizer = optimizer.optimizer
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def takes_vectors(optimizer: Optimizer) -> bool:
    """False for optimizers such as torch's Muon, whose constructor insists on matrices."""
    inner = innermost(optimizer)
    if is_torchs_own(inner):
        kind: Any = type(inner)
        try:
            kind([torch.zeros(1, requires_grad=True)])
        except ValueError:
            return False
    return True


def runs_line_search(optimizer: Optimizer) -> bool:
    """True for optimizers like L-BFGS, which demand a closure and need its exact gradients."""
    closure = inspect.signature(type(innermost(optimizer)).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def gradient_decay(optimizer: Optimizer, group: Group) -> float:
    """The λ for which the optimizer will act on `grad + λ·weight`. 0 if its decay is decoupled."""
    if not isinstance(optimizer, _ADDS_DECAY_TO_GRADIENT) or group.get("decoupled_weight_decay"):
        return 0.0
    return float(-group["weight_decay"] if group.get("maximize") else group["weight_decay"])


def override(scope: ExitStack, group: Group, **options: Any) -> None:
    """Set options of a parameter group until `scope` closes."""
    scope.callback(group.update, {name: group[name] for name in options})
    group.update(options)


def stored_values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> None:
    """Torch's own clipping rejects sparse gradients."""
    if values := [stored_values(p.grad) for p in parameters if p.grad is not None]:
        norm = torch.linalg.vector_norm(norms(values))
        scale_gradients(parameters, (max_norm / (norm + 1e-6)).clamp(max=1))


def scale_gradients(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    gradients = [local(p.grad) for p in parameters if p.grad is not None]
    if isinstance(factor, Tensor):
        for device in {gradient.device for gradient in gradients}:
            on_device = [g for g in gradients if g.device == device]
            torch._foreach_mul_(on_device, factor.to(device, non_blocking=True).squeeze())
    elif gradients:
        torch._foreach_mul_(gradients, factor)


def only_adds(optimizer: Optimizer) -> bool:
    """Whether it is SGD without momentum or decay, whose step is one operator for each weight."""
    extras = (g.get("momentum") or g.get("weight_decay") for g in optimizer.param_groups)
    return isinstance(optimizer, torch.optim.SGD) and not any(extras)
