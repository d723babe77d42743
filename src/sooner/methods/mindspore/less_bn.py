"""LessBN: removes the BatchNorm layers that residual and dense blocks can do without."""

from collections.abc import Collection
from typing import Any

from torch import nn

from sooner._torch_private import is_batch_norm
from sooner.layers import RemovedNorm
from sooner.profile.blocks import removable_norms
from sooner.profile.examples import confirm_runs_after, trace_example
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    Section,
)


def plan_removal(
    model: nn.Module, trained: Collection[nn.Parameter], example: Any
) -> dict[nn.Module, nn.Module]:
    """Each norm to remove, with its replacement. Those that the user froze are kept."""
    if not any(map(is_batch_norm, model.modules())):
        return {}
    _, trace = trace_example(model, model.forward, example, evaluating=True)
    return {
        norm: RemovedNorm(norm)
        for norm in removable_norms(trace)
        if all(p in trained for p in norm.parameters(recurse=False))
    }


class LessBNSection(Section):
    """Whether it brings the FN head and gradient centralization along."""

    fn_flag: bool = True
    gc_flag: bool = True


class LessBN(Method):
    """Changes the function and the state-dict keys, so it is for training from scratch."""

    name = "less_bn"
    stage = Stage.SURGERY
    levels, gives_way_to = ("O1", "O2"), ("dim_reduce",)
    section, has_switch = LessBNSection, True
    fails_when_sharded = "it replaces layers. Apply sooner.compat.LessBN before fully_shard"

    def set_up(self) -> None:
        context, model = self.context, self.context.model
        if plan := plan_removal(model, context.trained_parameters(), context.example):
            context.replace_modules(plan)
            confirm_runs_after(self.name, model, context.example)
        removed = sum(isinstance(module, RemovedNorm) for module in model.modules())
        kept = sum(map(is_batch_norm, model.modules()))
        if removed:
            self.report_applied(f"removed {removed} of {removed + kept} BatchNorm layers")
        elif kept:
            self.stand_aside("no trained BatchNorm sits in a residual or dense block")
        else:
            self.stand_aside("the model has no BatchNorm layer")
