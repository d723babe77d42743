"""Whether a dense network and its loop are of a kind on which SOAP has shown a gain."""

from collections.abc import Mapping

from torch import nn
from torch.optim import Adam

from sooner.distributed.collectives import Collectives, gathered
from sooner.functional.eigenbases import LONGEST_INTERVAL, refresh_flops, step_flops
from sooner.methods.fewer_steps.survey import MOST_EXTRA_FLOPS, OTHER_LOSS, Survey
from sooner.optim.optimizers import innermost
from sooner.profile.architectures import Architecture
from sooner.profile.objectives import Objective, objective_of
from sooner.profile.roles import weights_in
from sooner.profile.trace import Trace
from sooner.runtime.events import Backward, Batch

NO_MATRIX = "the model trains no linear layer"
# Roughly what each device computes while the host starts the operators for one matrix.
_CPU_CALL_FLOPS, _GPU_CALL_FLOPS = 1e7, 1e10
# By estimate, a GPU's decomposition takes as long as starting the operators of so many matrices.
_CALLS_OF_A_GPU_REFRESH = 10
# Where the loss holds derivatives, stale bases can double the steps that a run needs. So there,
# refreshing them may take this share of an update. In plain regression it saved less than it cost.
_SHARE_FOR_REFRESHING = 0.2
# Over a forward pass: an update, and one whose loss holds derivatives of the model.
_UPDATE_FLOPS, _FLOPS_WITH_DERIVATIVES = 3, 15
_OBJECTIVES = {Objective.SQUARED_ERROR, Objective.SUM_OF_POWERS, Objective.CROSS_ENTROPY}


def matrices_in(trace: Trace, trained: Mapping[nn.Parameter, str]) -> list[nn.Parameter]:
    """Without embeddings, and those that the forward pass overwrites."""
    return [
        parameter
        for parameter, weight in weights_in(trace).items()
        if parameter in trained and parameter.dim() == 2 and parameter.is_floating_point()
        if not weight.is_embedding and trained[parameter] not in trace.overwritten
    ]


class DenseSurvey(Survey):
    _differentiates = False
    refresh_interval = LONGEST_INTERVAL

    def reason_against_model(self, trace: Trace, batch: Batch) -> str | None:
        context = self._context
        self._trace, self._batch, self.architecture = trace, batch, Architecture.of(trace)
        if not self.architecture.is_perceptron:
            return "it has shown a gain in dense networks only"
        self.is_pretrained = self._judge() if self._judge else context.is_pretrained
        if self.is_pretrained:
            return "the weights are pretrained"
        if not isinstance(innermost(context.optimizer), Adam):
            return "it works inside Adam and AdamW only"
        matrices = matrices_in(trace, context.trained_parameters())
        calls = sum(_CPU_CALL_FLOPS if p.is_cpu else _GPU_CALL_FLOPS for p in matrices)
        self._step_flops = calls + sum(step_flops(*p.shape) for p in matrices)
        waits = _CALLS_OF_A_GPU_REFRESH * _GPU_CALL_FLOPS * sum(not p.is_cpu for p in matrices)
        self._refresh_flops = waits + sum(refresh_flops(*p.shape) for p in matrices)
        return None if matrices else NO_MATRIX

    def note(self, backward: Backward) -> None:
        self._differentiates |= backward.creates_graph
        if self._trace is not None and not backward.creates_graph:
            self._objectives.add(objective_of(backward.loss_node, self._trace))

    def _reason_against_update(self, passes: float, ranks: Collectives | None) -> str | None:
        factor = _FLOPS_WITH_DERIVATIVES if self._differentiates else _UPDATE_FLOPS
        # A pass shows only its first backward pass, which for such a loss is the derivative's.
        is_seen = self._differentiates or bool(self._objectives)
        is_known = is_seen and self._objectives <= _OBJECTIVES
        self._objectives.clear()
        # Each rank takes the whole step, so the others' batches do not repay it.
        own = is_known, self._differentiates, factor * passes * self.architecture.flops
        are_known, differentiate, flops = zip(*gathered(ranks, own), strict=True)
        if not all(are_known):
            return OTHER_LOSS
        update = max(1, *flops)
        step, refresh = self._step_flops / update, self._refresh_flops / update
        if (extra := step + refresh / LONGEST_INTERVAL) > MOST_EXTRA_FLOPS:
            return f"with so small a batch, SOAP would add {extra:.0%} to an update's arithmetic"
        if any(differentiate):
            room = min(_SHARE_FOR_REFRESHING, MOST_EXTRA_FLOPS - step)
            fitting = (n for n in range(1, LONGEST_INTERVAL) if refresh / n <= room)
            self.refresh_interval = next(fitting, LONGEST_INTERVAL)
        return None
