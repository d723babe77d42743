"""Whether a model and its loop are of a kind on which level "fast" has shown a gain.

The kinds are those of the convergence suite. To add one, first add a loop of that kind there.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import SGD, Adam

from sooner.distributed.collectives import Collectives, gathered, has_other_ranks
from sooner.methods.fewer_steps.hidden_weights import NO_HIDDEN_WEIGHT, hidden_weights, step_flops
from sooner.optim.optimizers import innermost
from sooner.profile.architectures import Architecture
from sooner.profile.objectives import Objective, objective_of
from sooner.profile.trace import Trace
from sooner.runtime.context import Context
from sooner.runtime.events import Backward, Batch, Update

MOST_EXTRA_FLOPS = 0.5
# Where it would cost a language model more, Muon steps once in up to this many updates, as long
# as that leaves it so many steps.
_LONGEST_INTERVAL, _LEAST_STEPS = 4, 100
# In a shorter run, a fresh convolutional network ended worse with Muon than without.
_LEAST_UPDATES = 50
_OTHER_MODEL = "it has shown a gain in convolutional networks and transformers only"
OTHER_LOSS = "it has shown no gain with this kind of loss"
# The loop may average gradients by itself, and its replicas would then drift apart.
_OWN_AVERAGING = "without DDP or FSDP2, each worker would decide from its own batches"


class Survey:
    """Looks at the model when a pass is planned, and at the loop during one update.

    On fresh weights, all of the gain at equal steps is Muon's. So where Muon cannot act, nor do
    the methods that trade quality for cheaper steps, or that are fitted to Muon's large steps.
    """

    def __init__(self, context: Context, judge: Callable[[], bool] | None = None) -> None:
        """`judge` tells whether the weights are pretrained, in place of asking all ranks."""
        self._context, self._judge = context, judge
        self._trace: Trace | None = None
        self._objectives: set[Objective] = set()
        self.muon_interval = 1
        self.has_other_terms = False

    @property
    def has_seen_model(self) -> bool:
        return self._trace is not None

    def reason_against_model(self, trace: Trace, batch: Batch) -> str | None:
        context = self._context
        self._trace, self._batch, self.architecture = trace, batch, Architecture.of(trace)
        self.is_pretrained, self._muon_flops = not self._judge and context.is_pretrained, 0
        if not (self.architecture.is_convolutional or self.architecture.is_transformer):
            return _OTHER_MODEL
        self.is_pretrained = self._judge() if self._judge else self.is_pretrained
        if self.is_pretrained:
            return None
        is_short = (context.budget.total_steps or _LEAST_UPDATES) < _LEAST_UPDATES
        if is_short and self.architecture.is_convolutional and not context.updates:
            return f"a convolutional network gains nothing in under {_LEAST_UPDATES} updates"
        optimizer = innermost(context.optimizer)
        if not isinstance(optimizer, SGD | Adam):
            return f"Muon works inside SGD, Adam and AdamW, not {type(optimizer).__name__}"
        hidden = hidden_weights(trace, context.trained_parameters())
        self._muon_flops = sum(step_flops(*pair) for pair in hidden.items())
        return None if hidden else NO_HIDDEN_WEIGHT

    def note(self, backward: Backward) -> None:
        if self._trace is not None:
            self._objectives.add(objective := objective_of(backward.loss_node, self._trace))
            self.has_other_terms |= objective == Objective.SUM_WITH_CROSS_ENTROPY

    def reason_against_loop(self, update: Update) -> str | None:
        """The same on all ranks, each of which must ask."""
        ranks = self._context.collectives if self._context.in_lockstep else None
        return self.reason_against_batches(update.batches, ranks)

    def reason_against_batches(
        self, batches: Sequence[Batch], ranks: Collectives | None
    ) -> str | None:
        if self._context.collectives is None and has_other_ranks():
            return _OWN_AVERAGING
        return self._reason_against_update(sum(b.size for b in batches) / self._batch.size, ranks)

    def _reason_against_update(self, passes: float, ranks: Collectives | None) -> str | None:
        is_known = bool(self._objectives) and self._objectives <= self._known_objectives()
        self._objectives.clear()
        own: Any = (is_known, 3 * passes * self.architecture.flops)
        everyone = gathered(ranks, own)
        if not all(is_known for is_known, _ in everyone):
            return OTHER_LOSS
        extra = self._muon_flops / max(1, sum(flops for _, flops in everyone))
        if extra > MOST_EXTRA_FLOPS:
            self.muon_interval = self._longest_interval()
        if extra / self.muon_interval > MOST_EXTRA_FLOPS:
            return f"with so small a batch, Muon would add {extra:.0%} to an update's arithmetic"
        return None

    def _longest_interval(self) -> int:
        model, length = self.architecture, self._context.budget.total_steps or 0
        longest = min(_LONGEST_INTERVAL, max(1, length // _LEAST_STEPS))
        return longest if model.is_language_model else 1

    def _known_objectives(self) -> set[Objective]:
        model, known = self.architecture, {Objective.CROSS_ENTROPY}
        # A convolutional network without norms, under a weighted loss, is most likely a policy.
        if model.has_norms or model.is_transformer:
            known.add(Objective.WEIGHTED_CROSS_ENTROPY)
            if not self.is_pretrained:
                known.add(Objective.SUM_WITH_CROSS_ENTROPY)
        if model.keeps_image_size and model.has_norms and not self.is_pretrained:
            known.add(Objective.SQUARED_ERROR)
        return known
