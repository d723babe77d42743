"""The FN head: the last linear layer compares directions only."""

from collections.abc import Collection
from typing import Any, Self

from torch import nn

from sooner.layers import CosineHead
from sooner.optim.optimizers import takes_vectors
from sooner.profile.examples import confirm_runs_after, trace_example
from sooner.runtime.method import Method, Stage


def head_skip_reason(
    model: nn.Module, head: nn.Linear | None, trained: Collection[nn.Parameter]
) -> str | None:
    if head is None:
        return "the model does not end in a linear layer"
    if head is model:
        return "the model is a bare linear layer, which cannot be replaced in place"
    own_parameters = {name for name, _ in head.named_parameters()}
    if type(head).forward is not nn.Linear.forward or not own_parameters <= {"weight", "bias"}:
        return f"the last layer, a {type(head).__name__}, is more than a plain linear layer"
    if head.weight not in trained:
        return "the last linear layer is frozen"
    return None


def has_cosine_head(model: nn.Module) -> bool:
    return any(isinstance(module, CosineHead) for module in model.modules())


class FNHead(Method):
    """Keeps the head's weight, drops its bias and adds a trainable multiplier that starts at 1."""

    name = "fn_head"
    stage = Stage.SURGERY
    section, part_of, gives_way_to = None, "less_bn", ("dim_reduce",)
    fails_when_sharded = "it replaces layers. Apply sooner.compat.LessBN before fully_shard"

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        return cls() if "less_bn" in switched_on and config.less_bn.fn_flag else None

    def set_up(self) -> None:
        context, model = self.context, self.context.model
        if not has_cosine_head(model):
            head = self.find_head(model)
            skip_reason = head_skip_reason(model, head, context.trained_parameters())
            if skip_reason or head is None:
                return self.stand_aside(str(skip_reason))
            if not takes_vectors(context.optimizer):
                return self.stand_aside("the optimizer cannot train the head's multiplier")
            self.replace(head)
        name = next(n for n, module in model.named_modules() if isinstance(module, CosineHead))
        self.report_applied(f"{name!r} is a cosine head")

    def replace(self, head: nn.Linear) -> None:
        self.context.replace_modules({head: CosineHead(head)})
        confirm_runs_after(self.name, self.context.model, self.context.example)

    def find_head(self, model: nn.Module) -> nn.Linear | None:
        """The linear layer that runs last, if no other layer with weights follows it."""
        if not any(isinstance(module, nn.Linear) for module in model.modules()):
            return None
        _, trace = trace_example(model, model.forward, self.context.example, evaluating=True)
        for op in reversed(trace.ops):
            if isinstance(op.module, nn.Linear):
                return op.module
            if op.from_input and any(s.parameter is not None and s.shape for s in op.inputs):
                return None
        return None
