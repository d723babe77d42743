"""The one summary with which a script ends, however many networks it has trained."""

import collections
import textwrap
from collections.abc import Sequence

from sooner.figures import Totals
from sooner.records.advice import Advice
from sooner.script.outcomes import Outcome

_MOST_NAMES, _WIDTH = 4, 100


def summary_lines(
    outcomes: Sequence[Outcome], totals: Totals | None, gain: float | None, advice: Advice | None
) -> list[str]:
    """`gain` is the whole script's, if there is a script."""
    outcomes = sorted(outcomes, key=lambda outcome: -outcome.updates)
    lines = [] if totals is None else [totals.gain_line(gain), totals.time_line()]
    if not any(outcome.has_plan for outcome in outcomes):
        lines.append("Gain: none; so small a model stayed plain, since a plan would not repay.")
    if advice is not None:
        lines.append(f"Measured: {advice.finding}.")
    if totals is not None:
        lines.append(totals.next_line(steps_advice=advice.remedy if advice else ""))
    elif advice is not None:
        lines.append(f"Next: {advice.remedy}.")
    lines += _reports(outcomes) if outcomes[0].report else _applied(outcomes)
    return [f"sooner boosted {_names(outcomes)}:", *(f"  {line}" for line in lines)]


def _names(outcomes: Sequence[Outcome]) -> str:
    counts = collections.Counter(outcome.name for outcome in outcomes)
    names = [name if count == 1 else f"{name} ({count} models)" for name, count in counts.items()]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} more"]
    return ", ".join(names)


def _applied(outcomes: Sequence[Outcome]) -> list[str]:
    """Each method once, as it is in the network that trained longest."""
    details: dict[str, str] = {}
    for outcome in outcomes:
        details = details | outcome.details | details
    lines, width = [], max(map(len, details), default=0)
    for name, detail in details.items():
        if (count := sum(name in outcome.details for outcome in outcomes)) < len(outcomes):
            detail = f"in {count} of {len(outcomes)} networks; {detail}"
        start = f"  applied  {name:{width}}  "
        lines += textwrap.wrap(
            detail or " ", _WIDTH, initial_indent=start, subsequent_indent=" " * len(start)
        ) or [start.rstrip()]
    return lines


def _reports(outcomes: Sequence[Outcome]) -> list[str]:
    """One for each kind of network."""
    kinds = {(outcome.name, *outcome.applied): outcome for outcome in reversed(outcomes)}
    lines = []
    for outcome in reversed(kinds.values()):
        lines += [f"{outcome.name}:"] * (len(kinds) > 1)
        lines += outcome.report.splitlines()
    return lines
