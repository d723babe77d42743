"""The choices that a run starts from: those that usually win here, if they pass their checks."""

from typing import Any

from sooner.autotune.checks import Check
from sooner.autotune.method import Autotuned
from sooner.autotune.options import Options
from sooner.runtime.dry_run import DryRun
from sooner.runtime.method import AUTO

PENDING = "; yet to be timed"


def start(options: Options, dry_run: DryRun) -> None:
    check, methods = options.new_check(dry_run), options.open_methods
    # One check serves them all, unless it fails.
    usual: dict[Autotuned, Any] = {}
    for method in methods:
        usual[method] = options.usual(method, options.is_lowered(usual))
    all_pass = options.objection(usual, check) is None
    for method in () if all_pass else methods:
        method.choose(method.choices[0])
    for method in methods:
        is_lowered = options.is_lowered({})
        candidates, choice = (
            options.candidates(method, is_lowered),
            options.usual(method, is_lowered),
        )
        if isinstance(candidates, str):
            method.drop(candidates)
        elif choice == method.choices[0]:
            method.drop(f"off at the start{PENDING}")
        else:
            _turn_on(method, candidates, options, check)


def _turn_on(method: Autotuned, candidates: list[Any], options: Options, check: Check) -> None:
    """With the first candidate that passes. If none does, the method is off for good."""
    objections = []
    for choice in candidates:
        if (objection := options.objection({method: choice}, check)) is None:
            is_timed = method.use == AUTO
            detail = f"usually faster here{PENDING}" if is_timed else "passed its checks; untimed"
            return method.settle(choice, detail)
        objections.append(objection)
    if check.is_conclusive:
        method.step_back(objections[0])
    else:
        method.drop(objections[0])
