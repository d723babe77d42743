"""LessBN, the FN head and centralization, by MindSpore's rules."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from sooner import methods
from sooner.errors import ConfigTypeError, warn
from sooner.layers import CosineHead, RemovedNorm
from sooner.methods.mindspore.fn_head import has_cosine_head, head_skip_reason
from sooner.methods.mindspore.less_bn import plan_removal
from sooner.profile.examples import confirm_runs_after
from sooner.profile.trace import Trace
from sooner.profile.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from sooner.runtime.surgery import replace_modules


def LessBN(network: nn.Module, fn_flag: bool = False, *, example: Any = None) -> nn.Module:
    """Convert `network` in place and return it. Build the optimizer afterwards."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"LessBN takes a torch.nn.Module, got {type(network).__name__}.")
    if not isinstance(fn_flag, bool):
        raise ConfigTypeError(f"fn_flag must be True or False, got {fn_flag!r}.")
    # A network that is frozen as a whole is being made ready for a converted one's weights.
    trained = {p for p in network.parameters() if p.requires_grad} or set(network.parameters())
    with ExitStack() as rollback:
        if plan := plan_removal(network, trained, example):
            replace_modules(network, None, plan, rollback)
            confirm_runs_after("less_bn", network, example)
        if not any(isinstance(module, RemovedNorm) for module in network.modules()):
            warn("LessBN found no trained BatchNorm in a residual or dense block.")
        if fn_flag and not has_cosine_head(network):
            head = _last_registered_linear(network)
            if (skip_reason := head_skip_reason(network, head, trained)) or head is None:
                warn(f"fn_flag does nothing: {skip_reason}.")
            else:
                replace_modules(network, None, {head: CosineHead(head)}, rollback)
        rollback.pop_all()
    return network


def _last_registered_linear(network: nn.Module) -> nn.Linear | None:
    """Attention reads its `out_proj`'s weights without calling it, so that one is no head."""
    modules = list(network.modules())
    uncalled = {m.out_proj for m in modules if isinstance(m, nn.MultiheadAttention)}
    return next((m for m in modules[::-1] if isinstance(m, nn.Linear) and m not in uncalled), None)


class LastRegisteredHead(methods.FNHead):
    def find_head(self, model: nn.Module) -> nn.Linear | None:
        return _last_registered_linear(model)

    def replace(self, head: nn.Linear) -> None:
        self.context.replace_modules({head: CosineHead(head)})


class CentralizationByName(methods.Centralization):
    """Always along the first axis, for names without "bias", "beta" or "gamma"."""

    def needs_trace(self) -> bool:
        return False

    def output_axes(self, trace: Trace | None) -> dict[nn.Parameter, int | None]:
        model = self.context.model
        exempt = {
            parameter
            for module in model.modules()
            if isinstance(module, CosineHead)
            or (isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS) and module.groups > 1)
            for parameter in module.parameters()
        }
        return {
            parameter: 0
            for name, parameter in model.named_parameters()
            if parameter not in exempt and not any(w in name for w in ("bias", "beta", "gamma"))
        }
