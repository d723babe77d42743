"""Puts a finished study into words and rows."""

from collections.abc import Callable, Sequence
from statistics import fmean

from sooner.comparing.comparison import Arm, Comparison
from sooner.comparing.curves import Gain
from sooner.comparing.recipes import EQUAL_TIME, PLAIN, as_config, fits_a_config
from sooner.comparing.shortcut import Win
from sooner.comparing.study import Candidate, Study
from sooner.comparing.trials import Trial

_NO_WINNER = "No recipe wins by more than the noise"


def conclude(study: Study, comparison: Comparison, updates_in: Callable[[int], int] = int) -> None:
    """`updates_in` turns a length in a script's own unit into updates."""
    leader, found = study.leader, _winner(study)
    shown = found or (None if leader is None else (leader, _confirmations(leader)))
    comparison.verdict = _verdict(study) if found is None else _praise(*found, study.steps)
    comparison.notes += [] if found and study.winner is None else study.unsettled
    if plain := (shown[1].plain if shown else []) or list(study.plain.values()):
        comparison.arms = [_measured(PLAIN, "the reference", plain, 1.0)]
    for candidate in study.candidates:
        if found is not None and candidate is found[0]:
            arm = _measured(candidate.name, "confirmed", found[1].own, found[1].gain.ratio)
        else:
            arm = _arm(study, candidate)
        comparison.arms.append(arm)
    if shown and shown[1].equal_time:
        outcome = f"plain, in the time of {shown[0].name}"
        comparison.arms.append(_measured(EQUAL_TIME, outcome, shown[1].equal_time))
    if found is not None:
        winner, win = found
        comparison.best, comparison.gain = winner.name, win.gain.ratio
        comparison.interval = (win.gain.low, win.gain.high)
        if fits_a_config(winner.recipe):
            comparison.config = as_config(winner.recipe, updates_in(win.own[0].steps))
        else:
            comparison.notes.append(
                "The winner has a method of your own, which no config can hold."
            )


def _winner(study: Study) -> tuple[Candidate, Win] | None:
    """The search has the last word, if it has gone on after the shortcut and found one."""
    if (winner := study.winner) is not None:
        return winner, _confirmations(winner)
    return study.early if study.early and study.early[0].state != "failed" else None


def _confirmations(leader: Candidate) -> Win:
    own, plain, equal_time = ([runs[arm] for runs in leader.confirmations] for arm in range(3))
    return Win(leader.gain or Gain(1, 1, 1, 0), own, plain, equal_time)


def _times(gain: Gain) -> str:
    digits = 1 if gain.low > 1.15 else 2
    return f"{gain.ratio:.{digits}f}× sooner ({gain.low:.{digits}f}–{gain.high:.{digits}f}×)"


def _praise(winner: Candidate, win: Win, usual_steps: int) -> str:
    advice = f"run {win.own[0].steps:,} steps instead of {usual_steps:,}"
    if win.own[0].steps == usual_steps:
        advice = f"keep your {usual_steps:,} steps"
    return f"{winner.name} reaches the same score {_times(win.gain)}; {advice}."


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
    return (
        f"{_NO_WINNER}: {leader.name} is {_times(gain)} on new seeds. More seeds would narrow that."
    )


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
        gain = candidate.gain.ratio if candidate.gain else None
        return _measured(
            name, "not confirmed", [run for run, _, _ in candidate.confirmations], gain
        )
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
