"""Averages gradients in DDP's place, where a method needs less traffic than DDP's own.

DDP sends every bucket to every worker after every backward pass. Here frozen gradients stay home,
an accumulation window travels once, and AdaSum's gradients stay inside their node.
"""

import inspect
import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sooner._torch_private import after_backward, own_reduction_of, replace_reduction
from sooner.distributed.buckets import Reduction, cut_into_buckets
from sooner.distributed.collectives import Collectives
from sooner.errors import ConfigError
from sooner.optim.optimizers import parameters_of
from sooner.profile.pytree import tensors_in


class Demands(Protocol):
    """What the run's methods need of the averaging."""

    @property
    def saves_traffic(self) -> bool: ...

    @property
    def calls_per_update(self) -> int: ...

    @property
    def node_size(self) -> int | None: ...

    @property
    def hidden_parameters(self) -> Collection[Tensor]:
        """Trained parameters whose `requires_grad` is cleared for the present pass."""

    def frozen_parameters(self) -> Sequence[Tensor]: ...


class GradientReducer:
    def __init__(
        self, optimizer: Optimizer, demands: Demands, bucket_starts: int | Sequence[int] | None
    ) -> None:
        self._optimizer, self._demands = optimizer, demands
        starts = [bucket_starts] if isinstance(bucket_starts, int) else bucket_starts
        self.bucket_starts = None if starts is None else sorted(set(starts))
        # Why DDP goes on averaging for itself although a method would send less.
        self.skip_reason: str | None = None
        # One that only a framework knows of.
        self.known_reason: str | None = None
        self._ddp: DistributedDataParallel | None = None
        self._connected = ExitStack()
        self._is_in_charge = False
        self._may_scale_loss, self._has_stepped = True, False
        self._reset_backward()

    def set_up(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self._connected)
        count = len(parameters_of(self._optimizer))
        if self.bucket_starts and self.bucket_starts[-1] >= count:
            raise ConfigError(
                f"gradient_split_groups holds {self.bucket_starts[-1]}, but the optimizer has "
                f"{count} parameters. Use indices below {count}."
            )

    def connect(self, ddp: DistributedDataParallel, collectives: Collectives) -> None:
        self._connected.close()
        self._ddp, self._collectives, self._is_in_charge = ddp, collectives, False
        self._parameters = [
            p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
        ]
        self._hooked: set[Tensor] = set()
        self._lasting_skip_reason = self._find_lasting_skip_reason(ddp)
        size = self._demands.node_size or collectives.size
        self._averagers = collectives.node(size) if size > 1 else None
        self._connected.callback(setattr, self, "_ddp", None)

    def _find_lasting_skip_reason(self, ddp: DistributedDataParallel) -> str | None:
        held = set(parameters_of(self._optimizer))
        if any(p.requires_grad and p not in held for p in self._parameters):
            return "it also trains parameters that the boosted optimizer does not hold"
        tables = (m for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        return "the model has sparse gradients" if any(m.sparse for m in tables) else None

    def take_charge(self) -> bool:
        """Whether the gradients of the present pass under DDP are averaged here."""
        ddp = self._ddp
        if ddp is None:
            return False
        is_wanted = self._is_in_charge or self.bucket_starts is not None
        if not is_wanted and not self._demands.saves_traffic:
            return False
        self.skip_reason = self.known_reason or self._lasting_skip_reason or own_reduction_of(ddp)
        if self.skip_reason and self._demands.node_size:
            raise ConfigError(
                f"AdaSum must average gradients in DDP's place, and cannot, since "
                f'{self.skip_reason}. Change that, or pass skip=["adasum"].'
            )
        if not self._is_in_charge and not self.skip_reason:
            self._is_in_charge = True
            self._connected.callback(replace_reduction(ddp, self._after_forward))
        return self.is_in_charge

    @property
    def is_in_charge(self) -> bool:
        return self._ddp is not None and self._is_in_charge and not self.skip_reason

    @property
    def _waits_for_window(self) -> bool:
        return self._demands.calls_per_update > 1

    @property
    def leaves_gradients_unequal(self) -> bool:
        """Whether the workers hold different gradients when `optimizer.step()` begins."""
        return self.is_in_charge and (self._waits_for_window or self._demands.node_size is not None)

    def _after_forward(self, output: Any) -> bool:
        """Called where DDP would get ready for the backward pass. False leaves that to it."""
        ddp = self._ddp
        if ddp is None or not self.take_charge():
            return False
        self._reset_backward()
        syncs = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        # As under `no_sync`, buffers are broadcast after a pass whose gradients were sent.
        ddp.require_forward_param_sync = syncs and not self._waits_for_window
        if syncs:
            self._watch_backward(output)
        return True

    def _watch_backward(self, output: Any) -> None:
        for parameter in self._parameters:
            if parameter.requires_grad and parameter not in self._hooked:
                self._hooked.add(parameter)
                hook = parameter.register_post_accumulate_grad_hook(self._gradient_arrived)
                self._connected.callback(hook.remove)
        trained = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        # From an output's hook, the end is that of the whole pass and not of a checkpoint's part.
        for tensor in trained:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._backward_begins)
        self._cannot_see_output = all(tensor.grad_fn is None for tensor in trained)

    def _reset_backward(self) -> None:
        self._reduction: Reduction | None = None
        self._in_backward = self._saw_gradient = self._cannot_see_output = False

    def _backward_begins(self, gradients: Any = None) -> None:
        if not self._in_backward and self._ddp is not None:
            self._in_backward = True
            after_backward(self._backward_ends)

    def _gradient_arrived(self, parameter: Tensor) -> None:
        if self._cannot_see_output:
            self._backward_begins()
        if not self._in_backward:
            return  # a pass of the bare model, or one under `no_sync`
        if not self._saw_gradient and not self._waits_for_window:
            self._reduction = self._new_reduction()
        self._saw_gradient = True
        if self._reduction is not None:
            self._reduction.mark_ready(parameter)

    def _backward_ends(self) -> None:
        reduction, saw_gradient = self._reduction, self._saw_gradient
        self._reduction, self._in_backward, self._saw_gradient = None, False, False
        if reduction is not None:
            reduction.finish()
        if saw_gradient and self._may_scale_loss and self.leaves_gradients_unequal:
            self._share_overflow()

    def _new_reduction(self) -> Reduction | None:
        if self._averagers is None or self._ddp is None:
            return None
        frozen = set(self._demands.frozen_parameters())
        trained = set(self._demands.hidden_parameters)
        members = [p for p in self._parameters if p.requires_grad or p in trained]
        starts = [len(members) // 2] if self.bucket_starts is None else self.bucket_starts
        opening = {members[index] for index in starts if index < len(members)}
        most_bytes = self._ddp.bucket_bytes_cap if self.bucket_starts is None else math.inf
        sent = [p for p in members if p not in frozen]
        return Reduction(self._averagers, cut_into_buckets(sent, opening, most_bytes))

    def average_window(self) -> None:
        """Called once `.grad` holds the mean of an accumulation window."""
        if self._ddp is not None and self.take_charge():
            self._ddp.require_forward_param_sync = True
            if (reduction := self._new_reduction()) is not None:
                reduction.finish()

    def note_step(self) -> None:
        """A `GradScaler` shows itself only by calling `step`. Until then, one is assumed."""
        if not self._has_stepped and self.leaves_gradients_unequal:
            self._has_stepped, self._may_scale_loss = True, _is_called_by_scaler()

    @torch.no_grad()
    def _share_overflow(self) -> None:
        """Each worker's scaler looks at its own gradients alone, so all must show the overflow."""
        gradients = [p.grad for p in self._parameters if p.grad is not None and p.numel()]
        largest = torch.nn.utils.get_total_norm(gradients, math.inf)
        count = self._collectives.sum(
            (~largest.isfinite()).to(self._collectives.device, torch.float32).view(1)
        )
        for gradient in gradients[-1:]:
            gradient.masked_fill_(count.to(gradient.device).squeeze() > 0, math.inf)


def _is_called_by_scaler() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "step":
            caller = frame.f_locals.get("self")
            if isinstance(caller, torch.amp.GradScaler) and caller.is_enabled():
                return True
        frame = frame.f_back
    return False
