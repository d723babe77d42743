"""A fresh classifier on pretrained features, solved in closed form while the body trains."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from sooner._torch_private import never_compiled
from sooner.errors import ConfigError, real_number, whole_number
from sooner.functional.discriminant import class_moments, discriminant, float64_device
from sooner.methods.fewer_steps.base import RuleBased
from sooner.methods.fewer_steps.light_body import in_evaluation_mode, lower_layers
from sooner.optim.optimizers import innermost
from sooner.profile.freshness import sign_of_training
from sooner.profile.objectives import is_smoothed
from sooner.profile.roles import Weight, weights_in
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, Update
from sooner.runtime.method import Stage
from sooner.settings import BelowOne, Count, Positive
from sooner.transforms.stand_in import watched

# The features move, so the sums fade: over these updates, or these examples a class if longer.
_MEMORY_UPDATES, _MEMORY_EXAMPLES = 64, 24
# Rounding to bfloat16 explains a gradient that is this far from cross-entropy's.
_TOLERANCE = 0.03
# For the automatic choice. Two classes gained nothing, and the solve's cost is cubic in the width.
_LEAST_CLASSES, _MOST_CLASSES, _MOST_WIDTH = 10, 1000, 1024
# The optimizer takes the head over only if it then has so many updates. The automatic choice
# solves for one update longer for each that a run falls short of it.
_UPDATES_TO_TAKE_OVER = 600
_OTHER_LOSS = "the loss is not cross-entropy on the head's output, unweighted and with hard labels"


class SolvedHead(RuleBased):
    """After each of the first `updates` updates, sets the head by linear discriminant analysis.

    `scale` multiplies its logits. From then on the optimizer alone trains it. Meanwhile
    `dropout=False` turns dropout off, and the first share `depth` of the model's arithmetic is
    frozen. The automatic choice turns dropout off, and solves a short run throughout.
    """

    name = "solved_head"
    stage = Stage.UPDATE
    freezes = True
    gives_way_to = ("dim_reduce", "fn_head")
    fails_when_sharded = "each rank holds only a part of the head"

    def __init__(
        self,
        updates: Count = 200,
        scale: Positive = 0.2,
        *,
        dropout: bool | None = None,
        depth: BelowOne | None = None,
        use: Any = True,
    ) -> None:
        super().__init__(use)
        self.updates = whole_number("solved_head's updates", updates, 1)
        self.scale = real_number("solved_head's scale", scale)
        if not isinstance(dropout, bool | None):
            raise ConfigError(f"solved_head's dropout must be True or False, got {dropout!r}.")
        if depth is not None and real_number("solved_head's depth", depth, zero_allowed=True) >= 1:
            raise ConfigError(f"solved_head's depth must be below 1, got {depth!r}.")
        self.dropout, self.depth = dropout, depth

    def set_up(self) -> None:
        super().set_up()
        self._installed = self.context.until_removal()
        self._moments: Tensor | None = None
        self._lower: list[nn.Parameter] = []
        # Of the passes since the last update.
        self._new_moments: Tensor | None = None
        self._has_other_loss = self._has_token_labels = False

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._installed.close()
        if self.is_automatic and not self.context.is_pretrained:
            return "the weights are fresh"
        weights, trained = weights_in(trace), self.context.trained_parameters()
        last = {p for p, role in weights.items() if role.is_head and not role.is_embedding}
        layers = (module for module in self.context.model.modules() if type(module) is nn.Linear)
        heads = [layer for layer in layers if layer.weight in last and layer.weight in trained]
        if len(heads) != 1 or heads[0].bias not in trained or heads[0].out_features < 2:
            return "the model does not end in one trained nn.Linear with a bias and several outputs"
        self._head, self._trace = heads[0], trace
        if self.is_automatic and (reason := self._reason_against_task(list(weights.values()))):
            return reason
        depth = self.depth or 0.0
        self._lower = lower_layers(trace, trained.keys() - set(self._head.parameters()), depth)
        self.freezes = bool(self._lower)
        drops = not self.is_automatic if self.dropout is None else self.dropout
        quiet = [] if drops else trace.callers(trace.is_dropout)
        if self.context.updates < self._solved_updates:
            self._installed.callback(self.context.intercept(self._head, self._watch))
            for module in quiet:
                around = functools.partial(self._without_dropout, module)
                self._installed.callback(self.context.intercept(module, around))
        self.report_applied(
            f"{self._head.out_features} classes, in the first {self._solved_updates} updates"
            + ", without dropout" * bool(quiet)
            + f", with {len(self._lower)} lower tensors frozen" * self.freezes
        )
        return None

    @property
    def _solved_updates(self) -> int:
        length = self.context.budget.total_steps
        if not (self.is_automatic and length) or "updates" in self.arguments:
            return self.updates
        missing = _UPDATES_TO_TAKE_OVER - (length - self.updates)
        return max(self.updates, min(length, self.updates + missing))

    @property
    def _has_solved(self) -> bool:
        """Until it has, the loss may still turn out to be another."""
        return bool(self.applied) and self._moments is not None

    def _without_dropout(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if self._has_solved:
            return in_evaluation_mode(module, forward, args, kwargs)
        return forward(*args, **kwargs)

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        return self._lower if self._has_solved else ()

    def _reason_against_task(self, roles: list[Weight]) -> str | None:
        model = self._survey.architecture
        reads_text = model.is_transformer and any(role.is_embedding for role in roles)
        if not (reads_text or (model.is_convolutional and model.has_norms)):
            return "it has shown a gain in text classifiers and convolutional networks only"
        if not _LEAST_CLASSES <= self._head.out_features <= _MOST_CLASSES:
            return f"it is chosen for {_LEAST_CLASSES} to {_MOST_CLASSES:,} classes only"
        if self._head.in_features > _MOST_WIDTH:
            return f"it is chosen for heads of at most {_MOST_WIDTH:,} inputs only"
        if not isinstance(innermost(self.context.optimizer), Adam):
            return "it has shown a gain beside Adam and AdamW only"
        return None

    def reason_against_loop(self, update: Update) -> str | None:
        reason = super().reason_against_loop(update)
        if self.context.updates or sign_of_training(self._head):
            reason = reason or "the head is trained already"
        if self._has_token_labels:
            reason = reason or "it has shown no gain with a label for each token"
        return self.context.any_reason(reason)

    @property
    def _is_solving(self) -> bool:
        return self.applied is not False and self.context.updates < self._solved_updates

    @property
    def update_has_collectives(self) -> bool:
        return self._is_solving or self.is_undecided

    @property
    def must_skip_overflows(self) -> bool:
        return self._is_solving

    @never_compiled
    def _watch(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        logits = forward(*args, **kwargs)
        if self._is_solving and logits.requires_grad:
            self._has_token_labels |= logits.dim() > 2
            node: Any = watched(logits).grad_fn
            seen = [(args[0] if args else kwargs["input"]).detach(), logits.detach()]
            node.register_prehook(lambda given: self._note(seen, given[0]))
        return logits

    @torch.no_grad()
    def _note(self, seen: list[Tensor], gradient: Tensor | None) -> None:
        """Cross-entropy's gradient is a multiple of the probabilities, less one at the label."""
        if not seen or gradient is None:
            return
        is_labelled = gradient.reshape(-1, gradient.shape[-1]).abs().amax(1) != 0
        features, logits, gradient = (
            tensor.reshape(-1, tensor.shape[-1])[is_labelled].float()
            for tensor in (*seen, gradient)
        )
        seen.clear()  # the loop may keep the graph
        if not (len(gradient) and gradient.isfinite().all()):  # such a step is skipped
            return
        labels, expected = gradient.argmin(1), logits.softmax(1)
        expected[torch.arange(len(labels), device=labels.device), labels] -= 1
        # A batch that is already right leaves only rounding to compare.
        if expected.abs().max() > _TOLERANCE:
            error = gradient / gradient.norm() - expected / expected.norm()
            self._has_other_loss |= bool(error.norm() > _TOLERANCE)
        moments = class_moments(features, labels, logits.shape[1])
        self._new_moments = moments if self._new_moments is None else self._new_moments + moments

    def after_backward(self, backward: Backward) -> None:
        super().after_backward(backward)
        # While all classes are about as likely, smoothing does not show in the gradient.
        if self._new_moments is not None and self._moments is None:
            self._has_other_loss |= is_smoothed(backward.loss_node, self._trace)

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        new, self._new_moments = self._new_moments, None
        if not (self.applied and self._is_solving):
            return
        collectives = self.context.collectives
        if collectives is not None and not self.context.in_lockstep:
            return self._stop("ranks are out of step in a Join block")
        if reason := self.context.any_reason(_OTHER_LOSS if self._has_other_loss else None):
            return self._stop(reason)
        classes, width = self._head.weight.shape
        if new is None:
            device = float64_device(self._head.weight.device)
            new = torch.zeros(width + classes, width + 1, dtype=torch.float64, device=device)
        if collectives is not None:
            new = collectives.sum(new.to(collectives.device)).to(new.device)
        share = new[width:, -1].sum() / (_MEMORY_EXAMPLES * classes)
        kept = 1 - share.clamp(max=1 / _MEMORY_UPDATES)
        self._moments = new if self._moments is None else new + kept * self._moments.to(new)

    def _stop(self, reason: str) -> None:
        self._verdict = reason
        self.stand_aside(reason, for_good=True)

    @torch.no_grad()
    def after_update(self) -> None:
        moments = self._moments if self.applied else None
        if moments is not None and moments[self._head.in_features :, -1].sum() >= 2:
            weight, bias = discriminant(moments, self.scale)
            self._head.weight.copy_(weight.to(self._head.weight.dtype))
            self._head.bias.copy_(bias.to(self._head.bias.dtype))
        if not self._is_solving:
            self._moments = None
            self._installed.close()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "moments": self._moments}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if not isinstance(state["moments"], Tensor | None):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._moments, self._new_moments = state["moments"], None
