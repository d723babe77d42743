"""The base of methods that run large products in 16 bits, and the loops in which they step back."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sooner._torch_private import in_autocast_block
from sooner.autotune.method import Autotuned, Conditions
from sooner.profile.sandbox import Inputs
from sooner.profile.trace import Op, Trace, nodes_behind
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call, StepTimes
from sooner.runtime.method import Stage
from sooner.transforms.products import LoweredProducts, products_to_lower

# The choice that lowers single products.
PRODUCTS = "products"
_NO_PRODUCTS = "the model has no large product between its first layer and its output layer"
_DERIVATIVES = "the loop takes derivatives with respect to the input, which need float32"
_HELD_AGAINST_EVALUATION = (
    "the loop passes the same inputs in evaluation mode, which runs in float32, and may compare "
    "the results"
)
_KEPT_EVALUATIONS, _HASHED_COLUMNS, _NODES_SEARCHED = 4096, 512, 16


class Lowering(Autotuned):
    """Weights, gradients and everything between the products stay float32."""

    stage = Stage.PRECISION
    choices: ClassVar[tuple[Any, ...]] = (False, PRODUCTS)
    # Rounding is a price, so it has to win clearly.
    least_gain = 0.05
    lowers_precision = acts_without_gradients = True

    def lower(self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
        raise NotImplementedError

    def slowness(self, device: torch.device) -> str | None:
        """Why this precision cannot be the quicker one on `device`."""
        raise NotImplementedError

    def set_up(self) -> None:
        super().set_up()
        self._is_casting = False
        # Since the last update: hashes of the rows of evaluation passes, and the training input.
        self._evaluated: deque[Tensor] = deque(maxlen=_KEPT_EVALUATIONS)
        self._trained: Tensor | None = None

    def may_lower_precision(self, device: torch.device) -> bool:
        return self.use in (PRODUCTS, "untimed") or (
            self.is_automatic and not self.slowness(device)
        )

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        dtypes = {p.dtype for p in dry_run.model.parameters() if p.is_floating_point()}
        if others := dtypes - {torch.float32}:
            return f"the model has {others.pop()} weights, so its precision is left to it"
        if in_autocast_block() or trace.is_autocast:
            return "your own autocast block decides the precision"
        self._products = products_to_lower(trace)
        self._takes_derivatives = any(map(_differentiates_input, trace.ops))
        return _NO_PRODUCTS if self.choice == PRODUCTS and not self._products.by_module else None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[str] | str:
        if conditions.is_timed and (reason := self.slowness(conditions.device)):
            return reason
        if self.context.has_line_search:
            return "a line search needs a precise loss"
        if self._takes_derivatives or any(map(_is_differentiated, dry_run.inputs.tensors)):
            return _DERIVATIVES
        return [PRODUCTS] if self._products.by_module else _NO_PRODUCTS

    def usually_wins(self, conditions: Conditions) -> bool:
        return True

    @property
    def scope(self) -> str:
        if self.choice != PRODUCTS or not self.is_installed:
            return ""
        return f"{self._products.share:.0%} of the products' arithmetic"

    def install(self, undo: ExitStack) -> None:
        # On the calling modules, not around the model, so that checkpointing repeats it.
        for module, products in self._products.by_module.items() if self.choice == PRODUCTS else ():
            around = functools.partial(self._run, products)
            undo.callback(self.context.intercept(module, around))

    def _run(self, products: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_casting:
            return forward(*args, **kwargs)
        with LoweredProducts(products, self.lower):
            return forward(*args, **kwargs)

    def before_forward(self, call: Call) -> None:
        if call.recomputing:  # checkpointing opens an autocast block of its own
            return
        if self.is_automatic and self.applied and not call.is_dry_run and torch.is_grad_enabled():
            self._watch(call.inputs.tensors)
        self._is_casting = self.is_on and self.is_installed and not in_autocast_block()

    def _watch(self, tensors: Sequence[Tensor]) -> None:
        self._trained = tensors[0] if tensors else None
        if any(map(_is_differentiated, tensors)):
            self.step_back(_DERIVATIVES)
        elif self._was_evaluated():
            self.step_back(_HELD_AGAINST_EVALUATION)

    def before_evaluation(self, inputs: Inputs) -> None:
        is_watching = self.is_automatic and self.applied is not False
        if is_watching and inputs.tensors and self.may_lower_precision(inputs.tensors[0].device):
            self._evaluated.append(_row_hashes(inputs.tensors[0]))
            if self.applied and self._was_evaluated():
                self.step_back(_HELD_AGAINST_EVALUATION)

    def _was_evaluated(self) -> bool:
        """Whether most rows of the present training batch have been evaluated on these weights."""
        if self._trained is None or not self._evaluated:
            return False
        hashes = torch.cat(list(self._evaluated))
        return bool(torch.isin(_row_hashes(self._trained), hashes).float().mean() > 0.5)

    def end_update(self, times: StepTimes | None) -> None:
        super().end_update(times)
        self._evaluated.clear()
        self._trained = None


def _is_differentiated(tensor: Tensor) -> bool:
    """Whether it needs a gradient for its own sake, and not as another network's output."""
    if not tensor.requires_grad:
        return False
    nodes = itertools.islice(nodes_behind([tensor]), _NODES_SEARCHED)
    sources = [tensor] if tensor.is_leaf else [n.variable for n in nodes if hasattr(n, "variable")]
    return any(not isinstance(source, nn.Parameter) for source in sources)


def _differentiates_input(op: Op) -> bool:
    return op.name == "grad" or (op.name == "requires_grad_" and not op.from_weights)


@torch.no_grad()
def _row_hashes(tensor: Tensor) -> Tensor:
    """Exact, so that a row has the same one in any batch."""
    if (
        tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_complex()
        or not tensor.numel()
    ):
        return torch.zeros(0, dtype=torch.long)
    rows = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
    rows = rows[:, :: rows.shape[1] // _HASHED_COLUMNS | 1]
    bits = rows.float().contiguous().view(torch.int32).long()
    factors = (torch.arange(rows.shape[1], device=rows.device) * 2 + 1) ** 3
    return (bits * factors).sum(1)
