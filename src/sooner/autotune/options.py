"""What each method could choose on this model and device, and which choices pass their checks."""

from collections.abc import Mapping, Sequence
from typing import Any

from sooner.autotune.checks import Check
from sooner.autotune.method import Autotuned, Conditions
from sooner.errors import summarize, warn
from sooner.profile.trace import Trace
from sooner.runtime.context import Context
from sooner.runtime.dry_run import DryRun
from sooner.runtime.method import AUTO, Stage
from sooner.shards import can_gather

# A choice for some or all of the methods.
SetUp = Mapping[Autotuned, Any]
_TOO_LARGE = "the model is too large to be checked on one rank; pin it in the config"


def _obstacle(method: Autotuned, dry_run: DryRun, trace: Trace) -> str | None:
    """A model that a method cannot make sense of must still train."""
    try:
        return method.obstacle(dry_run, trace)
    except Exception as error:
        return f"it failed ({summarize(error)})"


class Options:
    """Equal on all ranks. The best kernels depend on the precision, so each has its own list."""

    def __init__(self, methods: Sequence[Autotuned], context: Context) -> None:
        self._methods, self._context = methods, context
        # By method and by whether products are lowered: the candidates, and if the first is usual.
        self._found: dict[str, dict[bool, tuple[list[Any] | str, bool]]] = {}
        self._is_autocast = False
        self._passed: list[dict[str, Any]] = []
        self._checked_on: Any = None
        self.distances: Mapping[int, float] = {}

    def find(self, dry_run: DryRun) -> None:
        """Installs the decisions that stand, and turns everything else off."""
        context, trace = self._context, dry_run.trace or Trace()
        is_too_large = context.is_sharded and not can_gather(dry_run.model)
        own: dict[str, str | None] = {}
        for method in self._methods:
            method.reopen()
            if method.applied is not False:
                obstacle = _obstacle(method, dry_run, trace)
                needs_check = method.given is None and method.phase == "passes"
                if dry_run.failure and (obstacle or needs_check):
                    obstacle = dry_run.failure
                own[method.name] = obstacle or (
                    _TOO_LARGE if is_too_large and needs_check else None
                )
        everyone = context.gather(own)
        for method in self._methods:
            if obstacle := next(filter(None, (seen.get(method.name) for seen in everyone)), None):
                method.drop(obstacle)
                if not method.is_automatic:
                    warn(f"{method.name} does nothing: {obstacle}.")
            else:
                method.choose(method.choice)
        self._is_autocast = bool(trace.is_autocast) or any(
            method.stage == Stage.PRECISION and method.choice is True for method in self._methods
        )
        found = {m.name: self._ask(m, dry_run) for m in self._methods if m.applied is None}
        self._found, self._is_autocast = context.broadcast((found, self._is_autocast))
        dtypes = sorted({str(p.dtype) for p in dry_run.model.parameters()})
        checked_on = (dry_run.entry, dry_run.batch, dry_run.device, dtypes)
        if any(context.gather(checked_on != self._checked_on)):
            self._passed, self._checked_on = [], checked_on

    def _ask(self, method: Autotuned, dry_run: DryRun) -> dict[bool, tuple[list[Any] | str, bool]]:
        found = {}
        for is_lowered in {True, self._is_autocast}:
            conditions = Conditions(
                dry_run.device, is_lowered, self._is_autocast, method.use == AUTO
            )
            try:
                answer = method.candidates(dry_run, conditions)
            except Exception as error:
                answer = f"it failed ({summarize(error)})"
            is_usual = method.use != AUTO or method.usually_wins(conditions)
            found[is_lowered] = (answer if isinstance(answer, str) else list(answer), is_usual)
        return found

    @property
    def open_methods(self) -> list[Autotuned]:
        return [m for m in self._methods if m.name in self._found and m.given is None]

    def is_lowered(self, set_up: SetUp) -> bool:
        precisions = (m for m in self._methods if m.stage == Stage.PRECISION)
        return self._is_autocast or any(set_up.get(m, m.kept) != m.choices[0] for m in precisions)

    def candidates(self, method: Autotuned, is_lowered: bool) -> list[Any] | str:
        return self._found[method.name][is_lowered][0]

    def usual(self, method: Autotuned, is_lowered: bool) -> Any:
        candidates, is_usual = self._found[method.name][is_lowered]
        return candidates[0] if is_usual and isinstance(candidates, list) else method.choices[0]

    def with_its_kernels(self, method: Autotuned, choice: Any) -> SetUp:
        """A precision comes with the choices that usually suit it."""
        if method.stage != Stage.PRECISION:
            return {method: choice}
        now, then = self.is_lowered({}), self.is_lowered({method: choice})
        kernels = (m for m in self.open_methods if m.stage == Stage.KERNELS)
        suited = {
            m: self.usual(m, then) for m in kernels if self.usual(m, then) != self.usual(m, now)
        }
        return {method: choice, **suited}

    def new_check(self, dry_run: DryRun) -> Check:
        return Check(dry_run, self._methods, self._context)

    def has_passed(self, set_up: SetUp) -> bool:
        """Whether it turns on nothing new beside what has passed a check together."""
        on = self._turned_on(set_up)
        return not on or any(all(seen.get(k) == v for k, v in on.items()) for seen in self._passed)

    def objection(self, set_up: SetUp, check: Check) -> str | None:
        """It leaves `set_up` in effect."""
        for method, choice in set_up.items():
            method.choose(choice)
        if self.has_passed(set_up):
            return None
        if objection := check.objection():
            return objection
        self._passed.append(self._turned_on(set_up))
        self.distances = check.distances
        return None

    def _turned_on(self, set_up: SetUp) -> dict[str, Any]:
        chosen = {m: set_up.get(m, m.kept) for m in self.open_methods if m.phase == "passes"}
        return {m.name: choice for m, choice in chosen.items() if choice != m.choices[0]}
