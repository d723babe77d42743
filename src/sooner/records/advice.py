"""What a script's earlier runs say about its next one.

A *reference* is a finished run of the script's own algorithm, and a *challenger* one that sooner
changed. The advice is the length at which a challenger ends as well as the reference.
"""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sooner.records.command import named_values, without_seeds
from sooner.records.record import Record, Score
from sooner.records.words import duration

_LENGTH = re.compile(r"epoch|step|iter", re.I)
_NO_LENGTH = re.compile(
    r"warm|log|eval|val|save|check|interval|every|freq|accum|decay|size|per|start|patience", re.I
)
_LOSS_WINDOW = 0.05
# A run that passes only once its rate has decayed was held back by that rate, and a shorter run
# decays earlier. After a whole decay, this share of the updates can go as well. A run that passes
# at its peak rate gets no such credit, since a shorter one would learn at a lower mean rate.
_WORTH_OF_DECAY = 0.08
# With a schedule, a shorter run is another run, and would miss half the time without a margin.
_MARGIN = 1.06
_LEAST_SAVING = 0.05
# How much longer to try after a run that fell short, when no longer one is known to succeed.
_STRETCH = 1.25


@dataclass(frozen=True)
class Advice:
    finding: str
    remedy: str
    # For the challenger's level. None if that has shown no gain.
    updates: int | None


@dataclass(frozen=True)
class _Measure:
    """The script's score, or else its training loss."""

    is_score: bool
    sign: int

    def marks(self, record: Record) -> list[Score]:
        if self.is_score:
            return record.scores
        points = [(p.update, p.seconds, p.loss) for p in record.curve if p.loss is not None]
        marks, first = [], 0
        for last, (update, seconds, _) in enumerate(points):
            while first < last and points[first][0] <= update - _LOSS_WINDOW * record.updates:
                first += 1
            losses = [loss for _, _, loss in points[first : last + 1]]
            marks.append(Score(update, seconds, sum(losses) / len(losses)))
        return marks

    def passing(self, record: Record, target: float) -> Score | None:
        """From when on it stayed at least as good, so that one lucky mark does not count."""
        marks = reversed(self.marks(record))
        good = list(itertools.takewhile(lambda m: self.sign * (m.value - target) >= 0, marks))
        return good[-1] if good else None

    def crossing(self, record: Record, passing: Score, target: float) -> float:
        """The update at which the line from the mark before `passing` meets the target."""
        if not (earlier := [m for m in self.marks(record) if m.update < passing.update]):
            return passing.update
        before = earlier[-1]
        spare = (passing.value - target) / (passing.value - before.value or math.inf)
        return passing.update - min(1.0, max(0.0, spare)) * (passing.update - before.update)


def advise(latest: Record, earlier: Iterable[Record]) -> Advice | None:
    """`earlier` holds the script's other records, the newest first."""
    if not _is_whole(latest):
        return None
    runs = [latest, *(r for r in earlier if _is_whole(r) and _is_same_task(r, latest))]
    runs.sort(key=lambda run: run.source != latest.source)
    challenger = next((run for run in runs if run.changing), None)
    reference = next((run for run in runs if not run.changing), None)
    if challenger is None or reference is None:
        return None
    if (measure := _measure(reference, challenger)) is None:
        return None
    target = measure.marks(reference)[-1].value
    what = f"final {'score' if measure.is_score else 'training loss'} of {target:.4g}"
    edited = ", before an edit" if reference.source != challenger.source else ""
    other = f"{reference.updates:,} updates, {duration(reference.seconds)}{edited}"
    goal = f'the "{reference.level}" run\'s {what} ({other})'
    level = f'"{challenger.level}"'
    if (mark := measure.passing(challenger, target)) is not None:
        finding = f"{level} passed {goal} at update {mark.update:,}, after {duration(mark.seconds)}"
    else:
        finding = f"{level} ended at {measure.marks(challenger)[-1].value:.4g}, short of {goal}"
    alike = [run for run in runs if _is_same_recipe(run, challenger, measure)]
    updates = _length(alike, reference, measure, target)
    updates, argument = _in_own_unit(updates or 0, challenger)
    if updates and updates * _pace(challenger) <= (1 - _LEAST_SAVING) * reference.seconds:
        return Advice(finding, _remedy(updates, argument, challenger, reference, measure), updates)
    if mark is not None and mark.update < challenger.updates:
        remedy = f'{level} ends better, but a shorter run would save little; for time use "safe"'
        return Advice(finding, remedy, None)
    return Advice(finding, f'{level} has saved no time here; use level "safe"', None)


def _is_whole(record: Record) -> bool:
    """Nor can one curve speak for the many models of a sweep."""
    is_one_task = any(network.updates > 0.9 * record.updates for network in record.networks)
    is_trained = bool(record.updates and record.seconds)
    return record.status == "finished" and is_trained and is_one_task and not record.is_resumed


def _is_length(name: str, value: str) -> bool:
    return value.isdecimal() and bool(_LENGTH.search(name)) and not _NO_LENGTH.search(name)


def _is_same_task(one: Record, other: Record) -> bool:
    def task(record: Record) -> object:
        settings = without_seeds([p for p in named_values(record.arguments) if not _is_length(*p)])
        return settings, {(n.name, n.parameters) for n in record.networks}

    return task(one) == task(other)


def _is_same_recipe(run: Record, challenger: Record, measure: _Measure) -> bool:
    keys = ("level", "options", "source", *["pattern"] * measure.is_score)
    is_alike = all(getattr(run, key) == getattr(challenger, key) for key in keys)
    return is_alike and bool(run.changing and measure.marks(run))


def _measure(reference: Record, challenger: Record) -> _Measure | None:
    have_scores = all(run.scores and run.score is not None for run in (reference, challenger))
    if have_scores and reference.pattern == challenger.pattern:
        if goal := challenger.goal or reference.goal:
            return _Measure(True, 1 if goal == "max" else -1)
        if trend := reference.scores[-1].value - reference.scores[0].value:
            return _Measure(True, 1 if trend > 0 else -1)
    loss = _Measure(False, -1)
    # The losses of networks that play against each other tell nothing of quality.
    is_single = sum(network.copies for network in reference.networks) == 1
    ends = [run.curve[-1].loss if run.curve else None for run in (reference, challenger)]
    return loss if is_single and None not in ends else None


def _pace(record: Record) -> float:
    return record.seconds / record.updates


def _length(
    runs: Sequence[Record], reference: Record, measure: _Measure, target: float
) -> int | None:
    marks = [(run, measure.passing(run, target)) for run in runs]
    short = max((run.updates for run, mark in marks if mark is None), default=0)
    passed = [(run, mark) for run, mark in marks if mark is not None and run.updates > short]
    if not passed:
        is_cut = short < (1 - _LEAST_SAVING) * reference.updates
        return min(reference.updates, math.ceil(short * _STRETCH)) if is_cut else None
    run, mark = min(passed, key=lambda pair: pair[0].updates)
    crossing = measure.crossing(run, mark, target)
    # Well past any length that has fallen short.
    least = min(math.sqrt(short * run.updates), short * _STRETCH)
    return max(1, math.ceil(max(least, crossing * _for_schedule(run, crossing))))


def _for_schedule(record: Record, update: float) -> float:
    """What a run needs of `update` if its schedule is fitted to its length."""
    rates = [(point.update, point.rate) for point in record.curve if point.rate is not None]
    if len({rate for _, rate in rates}) < 2:
        return 1.0
    so_far = [rate for at, rate in rates if at <= update]
    decay = 1 - so_far[-1] / max(so_far) if so_far and max(so_far) > 0 else 0.0
    return _MARGIN * (1 - _WORTH_OF_DECAY * decay)


def _in_own_unit(updates: int, run: Record) -> tuple[int, str]:
    """Rounded up to the unit of the script's argument for its length, with that argument."""
    lengths = [pair for pair in named_values(run.arguments) if _is_length(*pair)]
    if len(lengths) != 1 or not (given := int(lengths[0][1])):
        return updates, ""
    units = math.ceil(updates * given / run.updates - 1e-9)
    return round(units * run.updates / given), f", as {lengths[0][0]}{units}"


def _remedy(
    updates: int, argument: str, challenger: Record, reference: Record, measure: _Measure
) -> str:
    share = f'{updates / reference.updates:.0%} of the "{reference.level}" run'
    remedy = f'use "{challenger.level}" with {updates:,} updates{argument} ({share})'
    if measure.is_score:
        return f"{remedy}, with the schedule fitted to them"
    return f"{remedy}; pass --score to go by your own score, not the training loss"
