"""Whether level "fast" would act on a run that is at another level."""

from torch.optim import Adam

from sooner.methods.fewer_steps.advice import facts_of, share_of_usual_steps
from sooner.methods.fewer_steps.dense_survey import DenseSurvey
from sooner.methods.fewer_steps.initialisation import would_start_embeddings
from sooner.methods.fewer_steps.survey import Survey
from sooner.optim.optimizers import innermost
from sooner.profile.freshness import sign_of_training
from sooner.profile.trace import Trace
from sooner.runtime.context import Context
from sooner.runtime.events import Backward


class Prospect:
    """Judges by the first pass, as "fast" does. Each rank judges alone, since nothing follows."""

    def __init__(self) -> None:
        # Those that "fast" is sure to apply, as far as they save steps.
        self.methods: list[str] = []
        self._facts, self._lacks_schedule = facts_of(None, 1), False

    def look(self, context: Context, trace: Trace, backward: Backward) -> None:
        if len(context.optimizers) > 1 or context.is_sharded:
            return
        if _accepts(DenseSurvey, context, trace, backward):
            self.methods = ["soap"]
        if (survey := _accepts(Survey, context, trace, backward)) is None:
            return
        model, optimizer = survey.architecture, innermost(context.optimizer)
        self._facts = facts_of(model, survey.muon_interval)
        self._lacks_schedule = "initial_lr" not in optimizer.param_groups[0]
        if not survey.is_pretrained:
            self.methods = ["initialisation"] * would_start_embeddings(trace) + ["muon"]
        elif model.is_convolutional and model.has_norms and isinstance(optimizer, Adam):
            trains_all = all(weight.requires_grad for weight in context.model.parameters())
            self.methods = ["norm_tuning"] * trains_all

    def share_of_usual_steps(self, updates: float) -> float:
        methods = self.methods + ["schedule"] * self._lacks_schedule
        return share_of_usual_steps(methods, updates, **self._facts)


def _accepts(
    kind: type[Survey], context: Context, trace: Trace, backward: Backward
) -> Survey | None:
    survey = kind(context, judge=lambda: sign_of_training(context.model) is not None)
    if survey.reason_against_model(trace, backward.batch):
        return None
    survey.note(backward)
    batches = [backward.batch] * context.calls_per_update
    return None if survey.reason_against_batches(batches, None) else survey
