"""Puts a finished study into words and rows."""

from collections.abc import Callable, Sequence
from statistics import fmean

from sooner.comparing.comparison import Arm, Comparison
from sooner.comparing.recipes import EQUAL_TIME, PLAIN, as_config, fits_a_config
from sooner.comparing.study import Candidate, Study
from sooner.comparing.trials import Trial

_NO_WINNER = "No recipe wins by more than the noise"


def conclude(study: Study, comparison: Comparison, updates_in: Callable[[int], int] = int) -> None:
    """`updates_in` turns a length in a script's own unit into updates."""
    leader, winner = study.leader, study.winner
    comparison.verdict, comparison.notes = _verdict(study), comparison.notes + study.unsettled
    plain = [run for _, run, _ in leader.confirmations] if leader else []
    if plain := plain or list(study.plain.values()):
        comparison.arms = [_measured(PLAIN, "the reference", plain, 1.0)]
    comparison.arms += [_arm(study, candidate) for candidate in study.candidates]
    if leader is not None and leader.confirmations:
        shortened = [run for _, _, run in leader.confirmations]
        comparison.arms.append(
            _measured(EQUAL_TIME, f"plain, in the time of {leader.name}", shortened)
        )
    if winner is not None and (gain := winner.gain) is not None:
        comparison.best, comparison.gain = winner.name, gain.ratio
        comparison.interval = (gain.low, gain.high)
        if fits_a_config(winner.recipe):
            comparison.config = as_config(
                winner.recipe, updates_in(winner.confirmations[0][0].steps)
            )
        else:
            comparison.notes.append(
                "The winner has a method of your own, which no config can hold."
            )


def _verdict(study: Study) -> str:
    leader = study.leader
    if all(candidate.state == "failed" for candidate in study.candidates):
        return "Every recipe failed, so there is no verdict."
    if leader is None:
        if study.unsettled:
            return "The budget was too small for a verdict."
        return f"{_NO_WINNER}: none matched plain's score in less time."
    if len(leader.confirmations) < 2:
        return f"{leader.name} leads, but the budget ended before new seeds could confirm that."
    if not study.beats_equal_time(leader):
        advice = "More seeds would tell them apart."
        if study.plain_could_be_shorter(leader):
            short = leader.confirmations[0][2].steps
            advice = f"Try plain with {short:,} steps instead of {study.steps:,}."
        return (
            f"{_NO_WINNER}: {leader.name} leads, but plain scores about as well in the same time. "
            f"{advice}"
        )
    if (gain := leader.gain) is None:
        return f"{_NO_WINNER}: {leader.name} leads, but its score does not grow with its steps."
    digits = 1 if gain.low > 1.15 else 2
    times = f"{gain.ratio:.{digits}f}× sooner ({gain.low:.{digits}f}–{gain.high:.{digits}f}×)"
    if study.winner is None:
        return f"{_NO_WINNER}: {leader.name} is {times} on new seeds. More seeds would narrow that."
    steps = leader.confirmations[0][0].steps
    advice = f"run {steps:,} steps instead of {study.steps:,}"
    if steps == study.steps:
        advice = f"keep your {study.steps:,} steps"
    return f"{leader.name} reaches the same score {times}; {advice}."


def _measured(name: str, outcome: str, runs: Sequence[Trial], gain: float | None = None) -> Arm:
    seconds, score = fmean(run.seconds for run in runs), fmean(run.score for run in runs)
    return Arm(
        name,
        f"{outcome}; {len(runs)} {'seed' if len(runs) == 1 else 'seeds'}",
        runs[0].steps,
        seconds,
        score,
        gain,
    )


def _arm(study: Study, candidate: Candidate) -> Arm:
    name, curve, count = candidate.name, candidate.curve, len(candidate.trials)
    if candidate.state == "failed":
        return Arm(name, f"failed: {candidate.trials[-1].error}")
    if candidate.confirmations:
        outcome = "confirmed" if candidate is study.winner else "not confirmed"
        gain = candidate.gain.ratio if candidate.gain else None
        return _measured(name, outcome, [run for run, _, _ in candidate.confirmations], gain)
    if curve is None:
        return Arm(name, "not tried")
    runs = f"{count} {'run' if count == 1 else 'runs'}"
    if all(point.lead < 0 for point in candidate.points):
        longest = max(candidate.trials, key=lambda trial: trial.steps)
        return Arm(name, f"below plain in {runs}", longest.steps, longest.seconds, longest.score)
    outcome = f"gain estimated from {runs}{'; dropped' * (candidate.state == 'dropped')}"
    near = min(candidate.trials, key=lambda trial: abs(trial.steps - curve.steps))
    return Arm(
        name, outcome, near.steps, near.seconds, near.score, study.plain_seconds / curve.seconds
    )
