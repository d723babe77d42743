"""Whether a dense network and its loop are of a kind on which SOAP has shown a gain."""

from collections.abc import Mapping

from torch import nn
from torch.optim import Adam

from sooner.distributed.collectives import Collectives, gathered
from sooner.functional.eigenbases import soap_flops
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
        self._own_flops = calls + sum(soap_flops(*p.shape) for p in matrices)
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
        everyone = gathered(ranks, (is_known, factor * passes * self.architecture.flops))
        if not all(is_known for is_known, _ in everyone):
            return OTHER_LOSS
        extra = self._own_flops / max(1, *(flops for _, flops in everyone))
        if extra > MOST_EXTRA_FLOPS:
            return f"with so small a batch, SOAP would add {extra:.0%} to an update's arithmetic"
        return None
