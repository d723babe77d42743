"""Adds up the times of a run's networks, and says in three lines what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

PHASES = ("forward", "backward", "optimizer")
_LARGE_SHARE, _LEAST_GAIN = 0.3, 1.005


@dataclass
class Figures:
    """One network's times, each in seconds for the mean update."""

    updates: int
    # From one update to the next, with whatever else the loop does meanwhile but validation.
    period: float
    # Those of `PHASES`, and "validation".
    phases: dict[str, float]
    # How much longer a plain update would take. None where that was not timed.
    saved: float | None
    # The wait for the loader, if sooner can see it, and what would shorten it.
    waiting: float | None = None
    loader_advice: str = ""
    # The methods that aim at fewer steps, and what to try for fewer.
    changing: list[str] = field(default_factory=list)
    steps_advice: str = ""
    # Of the whole run: sooner's own time for planning, and the validation after the last update.
    overhead: float = 0.0
    final_validation: float = 0.0
    # False where no replay can stand in for its plain passes.
    has_replay: bool = True


def _work(network: Figures) -> float:
    return network.updates * sum(network.phases[phase] for phase in PHASES)


class Totals:
    """Of all networks, over a stretch of so many seconds and updates."""

    def __init__(self, networks: Sequence[Figures], seconds: float, updates: int) -> None:
        self._networks, self._updates = networks, max(1, updates)
        self._phases = {
            phase: sum(n.updates * n.phases.get(phase, 0.0) for n in networks)
            for phase in (*PHASES, "validation")
        }
        self._seconds = max(seconds, 1e-9)
        # Threads that train at the same time are busy for longer than the clock runs.
        self._busy = max(self._seconds, sum(self._phases.values()))
        self._main = max(networks, key=_work)

    @classmethod
    def of_one_loop(cls, networks: Sequence[Figures]) -> Self | None:
        """At the pace of its later updates."""
        if (leader := max(networks, key=lambda network: network.updates, default=None)) is None:
            return None
        seconds = leader.updates * (leader.period + leader.phases["validation"])
        return cls(networks, seconds, leader.updates)

    @property
    def saved(self) -> float:
        """The networks of a sweep that were not timed are taken to gain as the others do."""
        timed = [network for network in self._networks if network.saved is not None]
        saved = sum(network.updates * (network.saved or 0.0) for network in timed)
        share = sum(map(_work, timed)) / (sum(map(_work, self._networks)) or 1)
        return saved / (share or 1) * self._seconds / self._busy

    @property
    def gain(self) -> float | None:
        is_known = any(network.saved is not None for network in self._networks)
        return max(0.0, 1 + self.saved / self._seconds) if is_known else None

    @property
    def shares(self) -> dict[str, float]:
        shares = {phase: seconds / self._busy for phase, seconds in self._phases.items()}
        return {"data": max(0.0, 1 - sum(shares.values())), **shares}

    def gain_line(self, whole_script: float | None = None) -> str:
        if (gain := self.gain) is None and not self._main.has_replay:
            return "Gain: not estimated, since these passes cannot be replayed; use sooner compare."
        if gain is None:
            return "Gain: none so far; the plan needs more updates."
        if 1 / _LEAST_GAIN < gain < _LEAST_GAIN:
            text = "none; no setting makes an update faster here"
        elif whole_script is None:
            text = f"{gain:.2f}× the speed of a plain update, an estimate"
        else:
            text = f"{whole_script:.2f}× for the whole script, {gain:.2f}× in training; estimates"
        more = " Fewer steps come on top of that." if self._main.changing else ""
        return f"Gain: {text}.{more}"

    def time_line(self, *, is_alone: bool = True) -> str:
        names = {} if is_alone else {"data": "data and other networks"}
        parts = ", ".join(
            f"{names.get(phase, phase)} {share:.0%}"
            for phase, share in self.shares.items()
            if phase != "validation" or share >= 0.005
        )
        seconds = self._seconds / self._updates
        duration = f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"
        return f"Time: {duration} an update; {parts}."

    def next_line(self, *, is_alone: bool = True, steps_advice: str = "") -> str:
        """A bottleneck never hides the advice on steps, which is often worth more."""
        pieces = [steps_advice or self._main.steps_advice, self._bottleneck(is_alone)]
        advice = ". Also, ".join(filter(None, pieces))
        return f"Next: {advice or 'sooner knows nothing more that would help this loop'}."

    def _bottleneck(self, is_alone: bool) -> str:
        shares = self.shares
        loading = max(self._networks, key=lambda n: (n.waiting or 0, bool(n.loader_advice)))
        waited = sum(n.updates * (n.waiting or 0) for n in self._networks)
        if (waiting := min(shares["data"], waited / self._busy)) > _LARGE_SHARE / 2:
            remedy = loading.loader_advice or "make a sample cheaper to load, or use more cores"
            return f"{waiting:.0%} of the time waits for data; {remedy}"
        if (share := shares["validation"]) > _LARGE_SHARE:
            return f"validation takes {share:.0%} of the time; validate less often, or on less"
        if (share := shares["data"] - waiting) > _LARGE_SHARE and is_alone:
            if loading.waiting is not None:
                return f"{share:.0%} of the time goes to the loop's own code; profile that part"
            remedy = loading.loader_advice or "profile that part"
            return f"{share:.0%} of the time goes to data and the loop's own code; {remedy}"
        if (share := shares["optimizer"]) > _LARGE_SHARE:
            return f"the optimizer takes {share:.0%} of the time; try a larger batch"
        return ""
