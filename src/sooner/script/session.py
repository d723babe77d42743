"""Decides how each of a process's models is boosted, and tells the journal.

The core is imported on use: this module loads while torch does, perhaps from inside the core.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sooner.data.live import newest_iterator
from sooner.errors import ConfigError, summarize
from sooner.script.journal import Journal
from sooner.script.models import name_of
from sooner.script.outcomes import Outcome
from sooner.script.own_optimizers import StandIn
from sooner.script.settings import Settings
from sooner.script.tiny import is_tiny

if TYPE_CHECKING:
    from sooner.run import Run
    from sooner.runtime.core import Runtime
    from sooner.runtime.run_state import RunState

_WRONG_USAGE = 2
_ByIds = weakref.WeakValueDictionary[int, nn.Parameter]


class Session:
    def __init__(self, settings: Settings) -> None:
        self.journal = Journal(settings)
        self.meter, self.note = self.journal.meter, self.journal.note
        self.find_length: Callable[[], float] | None = None
        self._boosted: _ByIds = weakref.WeakValueDictionary()
        # Of the runs that have ended with their optimizers, unless they began pretrained.
        self._released: _ByIds = weakref.WeakValueDictionary()
        # A notebook can turn it off.
        self.is_on = True
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """For the models that are still to come."""
        self.journal.settings, self.options = settings, dict(settings.options)
        # A trainer knows its own length, so it gets the options without this.
        self._epochs, self._is_checked = self.options.pop("epochs", None), False

    def check_options(self) -> None:
        """A wrong config ends the script, before it trains."""
        if self._is_checked or self.options.keys() <= {"level", "total_steps"}:
            return
        self._is_checked = True
        try:
            with self.meter.own_work():
                require_usable(self.options)
        except (ConfigError, OSError) as error:
            self.note(str(error).removesuffix("."))
            raise SystemExit(_WRONG_USAGE) from None

    def postpones(self, model: nn.Module, optimizer: Optimizer, inputs: Sequence[Any]) -> bool:
        """Whether the model is to start plain. Options ask for a plan from the first update."""
        settings, level = self.journal.settings, self.options.get("level", "safe")
        has_options = (
            settings.full_report or self.find_length or settings.options.keys() - {"level"}
        )
        if has_options or level != "safe" or not is_tiny(model, optimizer, inputs):
            return False
        is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_wrapped = "forward" in vars(model) or isinstance(model, nn.DataParallel)
        return not (is_grouped or is_wrapped or _is_in_job(optimizer))

    def outcome_without_plan(self, model: nn.Module) -> Outcome:
        self.journal.begin()
        self.meter.start()
        parameters = sum(map(Tensor.numel, model.parameters()))
        return Outcome(name_of(model), level="safe", parameters=parameters, has_plan=False)

    def boost(
        self, model: nn.Module, optimizers: Sequence[Optimizer], so_far: Outcome | None = None
    ) -> None:
        """`so_far` is for a model that has started plain."""
        from sooner._boost import boost
        from sooner.distributed.collectives import is_distributed
        from sooner.optim.aliases import alias_of
        from sooner.profile.freshness import sign_of_training
        from sooner.runtime.core import runtime_of

        self.journal.begin()
        name, weights = name_of(model), list(model.parameters())
        if (
            (earlier := runtime_of(model))
            and id(weights[0]) in self._boosted
            and _is_reset(earlier)
        ):
            earlier.remove()
        if any(id(weight) in self._boosted for weight in weights):
            if not all(id(weight) in self._boosted for weight in weights):
                self.leave_alone(name, "it shares weights with a model that is boosted already")
        elif any(map(runtime_of, optimizers)) or any(map(runtime_of, model.modules())):
            self.leave_alone(name, "the script calls boost itself")
        elif any(map(_is_in_job, optimizers)):
            self.leave_alone(name, "a job of sooner.ft has to call boost itself")
        else:
            with self.boosting(name):
                options = self._length() | self.options
                if isinstance(optimizers[0], StandIn):
                    options = self._without_optimizer(name, options)
                elif any(id(w) in self._released for w in weights) and sign_of_training(model):
                    # A later phase is no new task. This run stays, and takes up further optimizers.
                    options = _only_safe(options)
                elif not is_distributed():
                    optimizers = list(map(alias_of, optimizers))
                self.follow(name, boost(model, list(optimizers), **options), so_far)

    def _without_optimizer(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        if (safe := _only_safe(options))["skip"] != list(options.get("skip", ())):
            self.note(f'{name} has no torch optimizer, so it gets only the methods of level "safe"')
        return safe | {"skip": [*safe["skip"], "fused_optimizer"]}

    def release(self, stand_in: StandIn) -> None:
        """The script has built a real optimizer for these weights."""
        from sooner.runtime.core import runtime_of

        if (runtime := runtime_of(stand_in)) is not None:
            runtime.remove()
            for weight in stand_in.param_groups[0]["params"]:
                self._released.pop(id(weight), None)

    def _length(self) -> dict[str, Any]:
        if self.find_length and 0 < (length := self.find_length()) < float("inf"):
            return {"total_steps": int(length)}
        if self._epochs is None:
            return {}
        loader, _ = newest_iterator() or (None, None)
        with contextlib.suppress(TypeError):
            if len(loader):  # type: ignore[arg-type]
                return {"epochs": self._epochs, "loader": loader}
        self.note("--epochs is ignored without a DataLoader that has a length; use --total-steps")
        return {}

    @contextlib.contextmanager
    def boosting(self, name: str) -> Iterator[None]:
        """A model that cannot be boosted trains as it is."""
        self.journal.begin()
        try:
            with self.meter.own_work():
                yield
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else summarize(error)
            self.leave_alone(name, reason)

    def follow(self, name: str, run: "Run", so_far: Outcome | None = None) -> None:
        from sooner.run import runtime_behind

        runtime = runtime_behind(run)
        weights = {id(weight): weight for weight in runtime.run_state.network.parameters()}
        self._boosted.update(weights)
        runtime.cleanup.callback(self._note_release, weights, runtime.run_state)
        self.journal.follow(name, run, so_far)

    def _note_release(self, weights: dict[int, nn.Parameter], run_state: "RunState") -> None:
        if not (run_state.pretrained and run_state.pretrained[0]):
            self._released.update(weights)
        for key in weights:
            self._boosted.pop(key, None)

    def leave_alone(self, name: str, reason: str) -> None:
        self.note(f"{name} is left as it is: {reason.removesuffix('.')}")


def _is_reset(runtime: "Runtime") -> bool:
    """Whether a sweep has given the model fresh weights again, for its next trial."""
    from sooner.profile.freshness import sign_of_training

    run_state = runtime.run_state
    began_fresh = run_state.pretrained is not None and not run_state.pretrained[0]
    is_over = began_fresh and runtime.budget.updates > 0 and not run_state.ranks.collectives
    return is_over and not sign_of_training(run_state.network)


def _only_safe(options: dict[str, Any]) -> dict[str, Any]:
    from sooner.integrations.staged import planned_methods

    lost = [method.name for method in planned_methods(options) if "safe" not in method.levels]
    return options | {"skip": [*options.get("skip", ()), *lost]}


def _is_in_job(optimizer: Optimizer) -> bool:
    return optimizer in getattr(sys.modules.get("sooner.ft.job"), "job_optimizers", ())


def require_usable(options: dict[str, Any]) -> None:
    from sooner.integrations.staged import planned_methods

    planned_methods(options)
