"""Attaches an ordered list of methods to one model and its optimizers."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sooner._torch_private import active_ddp
from sooner.data.live import reference_to
from sooner.distributed.collectives import Collectives, is_distributed
from sooner.distributed.ranks import Ranks, collectives_of, require_same
from sooner.distributed.reducer import GradientReducer
from sooner.errors import ConfigError, warn
from sooner.optim.accelerate import renew_step, unprepared
from sooner.optim.aliases import reference_to_original
from sooner.optim.optimizers import OptimizerWrapper, require_optimizer
from sooner.profile.examples import readings_of, trace_example
from sooner.runtime.budget import Budget, BudgetKeeper
from sooner.runtime.context import Context
from sooner.runtime.epochs import Epochs
from sooner.runtime.events import EntryPoint
from sooner.runtime.late_optimizers import LateOptimizers
from sooner.runtime.method import MeetsWorkers, Stage
from sooner.runtime.overflows import Overflows
from sooner.runtime.passes import ForwardPasses
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.run_state import RunState
from sooner.runtime.state_dict import StateCarrier
from sooner.runtime.steps import Steps
from sooner.runtime.support import unwrapped
from sooner.runtime.technique import Technique
from sooner.runtime.tuning import MakeTuner
from sooner.runtime.updates import Updates
from sooner.runtime.wrappers import Kind, Wrappers
from sooner.shards import sharded_modules

_boosted: "weakref.WeakKeyDictionary[nn.Module | Optimizer, weakref.ref[Runtime]]" = (
    weakref.WeakKeyDictionary()
)


def runtime_of(target: nn.Module | Optimizer) -> "Runtime | None":
    """The runtime of this model or optimizer, or of an optimizer that it wraps."""
    if target in _boosted:
        return _boosted[target]()
    return runtime_of(target.optimizer) if isinstance(target, OptimizerWrapper) else None


def _unregister(reference: "weakref.ref[nn.Module | Optimizer]") -> None:
    if (target := reference()) is not None:
        _boosted.pop(target, None)


def all_runtimes() -> "set[Runtime]":
    return {runtime for reference in list(_boosted.values()) if (runtime := reference())}


class Runtime:
    """It replaces an earlier one that trains the same weights of the same model.

    `model` may be None for methods that need nothing but the optimizer.
    """

    def __init__(
        self,
        model: nn.Module | None,
        optimizers: Optimizer | Sequence[Optimizer],
        methods: Iterable[Technique],
        *,
        make_tuner: MakeTuner | None = None,
        total_steps: int | None = None,
        total_seconds: float | None = None,
        pretrained: bool | None = None,
        example: Any = None,
        loader: Any = None,
        epochs: Epochs | None = None,
        seed: int = 0,
        bucket_starts: int | Sequence[int] | None = None,
    ) -> None:
        given = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
        for optimizer in given or [optimizers]:
            require_optimizer(optimizer)
        self.ranks, is_compiled = Ranks(), False
        if model is not None:
            model, self.ranks.attached, is_compiled = unwrapped(model)
        sharded = [] if model is None else sharded_modules(model)
        for module in sharded:
            module.reshard()
        self.run_state = run_state = RunState(
            model,
            list(dict.fromkeys(map(unprepared, given))),
            BudgetKeeper(total_steps, total_seconds, epochs),
            self.ranks,
            Wrappers(model),
            seed=seed,
            example=example,
            loader=reference_to(loader),
            is_sharded=bool(sharded),
            is_compiled_by_user=is_compiled,
            pretrained=None if pretrained is None else (pretrained, "as you said"),
        )
        earlier = _earlier_runtime(run_state)
        if example is not None and model is not None:
            readings_of(example, model)
        self.pipeline = Pipeline(
            methods, is_sharded=bool(sharded), optimizers=len(run_state.optimizers)
        )
        self.methods, self.cleanup, self.is_removed = (
            self.pipeline.techniques,
            run_state.cleanup,
            False,
        )
        self.reducer = GradientReducer(run_state.optimizers[0], self.pipeline, bucket_starts)
        self.tuner = make_tuner(self.methods, self._context("", 0)) if make_tuner else None
        self.passes = ForwardPasses(
            run_state, self.pipeline, self.tuner, self.reducer, self._notice_wrapper
        )
        self._updates = Updates(run_state, self.pipeline, self.passes)
        self._steps: list[Steps] = []
        self._attach(given, earlier)
        run_state.example = None

    def _context(self, name: str, stage: int) -> Context:
        return Context(self.run_state, self.pipeline, self.reducer, name, stage)

    def _attach(self, given: Sequence[Any], earlier: "Runtime | None") -> None:
        run_state = self.run_state
        with run_state.rollback, ExitStack() as pause:
            if earlier is not None:  # it stays whole until nothing can fail any more
                earlier.run_state.wrappers.enter(pause, Kind.PLAIN)
            try:
                self._set_up(given)
            except BaseException:
                self.cleanup.close()
                raise
            run_state.rollback.pop_all()
        if earlier is not None:
            earlier.cleanup.close()
        originals = filter(None, map(reference_to_original, run_state.optimizers))
        for target in (*run_state.optimizers, *(own() for own in originals), run_state.model):
            if target is not None:
                _boosted[target] = weakref.ref(self)
                self.cleanup.callback(_unregister, weakref.ref(target))
        for optimizer in given:
            renew_step(optimizer)

    def _set_up(self, given: Sequence[Any]) -> None:
        run_state, pipeline = self.run_state, self.pipeline
        self.cleanup.callback(setattr, self, "is_removed", True)
        for technique in pipeline.techniques:
            technique.context = self._context(technique.name, technique.stage)
            technique.applied, technique.detail, technique.failure = None, Technique.detail, None
            technique.set_up()
        run_state.keeper.fit_to_epochs(pipeline.calls_per_update)
        self.reducer.set_up(self.cleanup)
        for optimizer in given:
            self.cleanup.callback(renew_step, optimizer)
        for optimizer in run_state.optimizers:
            self._watch_steps(optimizer)
            StateCarrier(run_state, pipeline, optimizer, self.passes.restart)
        if run_state.model is None:
            return
        entry = self.passes.hook(run_state.model)
        if self.passes.are_watched:
            self._late = LateOptimizers(run_state, self._adopt, self._is_stepping)
            self.cleanup.callback(self._late.remove)
            self._plan_on_example(run_state.model, entry)

    def _plan_on_example(self, model: nn.Module, entry: EntryPoint) -> None:
        # Ranks plan together, and a model in evaluation mode is not what will be trained.
        if self.run_state.example is not None and model.training and not is_distributed():
            inputs, trace = trace_example(model, entry.function, self.run_state.example)
            dry_run = self.passes.planner.dry_run(entry, inputs)
            dry_run.own_trace = trace
            self.passes.planner.plan(dry_run, is_final=False)
            if self.tuner is not None:
                self.tuner.plan_on_example(dry_run)

    def _watch_steps(self, optimizer: Optimizer) -> None:
        parts = (self.run_state, self.pipeline, self.passes, self.reducer)
        self._steps.append(Steps(*parts, optimizer, self._updates.conclude))

    def _is_stepping(self) -> bool:
        return any(steps.is_running for steps in self._steps)

    def _adopt(self, optimizer: Optimizer) -> None:
        if runtime_of(optimizer) is None:
            self.run_state.optimizers.append(optimizer)
            self._watch_steps(optimizer)

    @property
    def budget(self) -> Budget:
        return self.run_state.keeper.budget

    def flush(self) -> bool:
        return self._steps[0].flush()

    def remove(self) -> None:
        if not self.is_removed and self.pipeline.has_partial_update:
            warn("remove() discards a partial accumulation window. Call flush() first to keep it.")
        self.cleanup.close()

    @property
    def is_in_use(self) -> bool:
        """Whether a pass may be under way, in this thread or another."""
        wrappers = self.run_state.wrappers
        is_running = wrappers.running.kind is not None or self.passes.backward.is_awaited
        return is_running or len(wrappers.threads) > 1

    def release(self) -> None:
        """Ends the run for good, and breaks its cycles, so that nothing waits for the collector."""
        self.cleanup.close()
        self.passes.release()
        self.pipeline.release()
        if self.tuner is not None:
            self.tuner.release()
        vars(self).pop("_late", None)

    def restart(self) -> None:
        """Plan anew at the next pass, as a rank does that has just loaded a state."""
        skipped, self.run_state.overflows = self.run_state.overflows.count, Overflows()
        self.run_state.keeper.restart(self.budget.updates - skipped, self.budget.seconds)
        # The transforms keep their choices, or the next update would round differently.
        transforms = [t for t in self.pipeline.techniques if t not in self.pipeline.methods]
        states = [transform.state_dict() for transform in transforms]
        self.passes.restart()
        for transform, state in zip(transforms, states, strict=True):
            transform.load_state_dict(state)

    def meet_at_set_up(self) -> None:
        """For a model that came wrapped or sharded. On an error, the run is taken down."""
        try:
            self.meet(self.ranks.attached or self.run_state.model)
        except BaseException:
            self.cleanup.close()
            raise

    def _notice_wrapper(self) -> None:
        if (running := active_ddp()) is not None:
            self.meet(running)

    def meet(self, model: nn.Module | None) -> None:
        if model is self.ranks.ddp or (collectives := collectives_of(model)) is None:
            return
        self.join(collectives)
        if isinstance(model, DistributedDataParallel):
            self.ranks.ddp = model
            self.reducer.connect(model, collectives)

    def join(self, collectives: Collectives) -> None:
        """What a rank has planned alone, before it knew of the others, does not count."""
        require_same(collectives.gather(self._shared_settings()))
        for method in self.pipeline.methods_that(MeetsWorkers):
            method.meet_workers(collectives)
        self.ranks.collectives = collectives
        self.passes.restart()

    def _shared_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "the list of methods": [method.name for method in self.methods],
            "gradient_split_groups": self.reducer.bucket_starts,
        }
        for method in self.methods:
            settings |= {f"{method.name}'s {k}": v for k, v in method.shared_settings().items()}
        follows = any(m.follows_budget or m.stage == Stage.UPDATE for m in self.pipeline.methods)
        if follows or any(method.freezes for method in self.pipeline.freezers):
            budget = self.budget
            settings |= {"total_steps": budget.total_steps, "total_seconds": budget.total_seconds}
        return settings


def _earlier_runtime(run_state: RunState) -> Runtime | None:
    """The one that a new one replaces. Raises if the objects do not go together."""
    model = run_state.model
    earlier = runtime_of(model) if model is not None else None
    for optimizer in run_state.optimizers:
        if optimizer in _boosted and runtime_of(optimizer) is not earlier:
            raise ConfigError(
                "This optimizer is already boosted, with another model. Call remove() on the "
                "earlier run first."
            )
    if model is None:
        return None
    trained = run_state.optimized_parameters().keys()
    if not trained:
        raise ConfigError(
            f"The optimizer holds no parameter of this {type(model).__name__}, so it belongs to "
            "another model. Build it from model.parameters()."
        )
    if earlier is not None and trained.isdisjoint(earlier.run_state.optimized_parameters()):
        raise ConfigError(
            "This model is already boosted, with an optimizer for other weights. Pass boost both "
            "optimizers in a list, or call sooner.remove(model) first."
        )
    return earlier
