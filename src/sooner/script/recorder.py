"""Keeps a run's record, and writes it as the run goes, since a signal may end it at any time."""

import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from sooner.figures import Figures, Totals
from sooner.records import scores, store
from sooner.records.record import Network, Score, Status
from sooner.script.meter import RESOLUTION, Meter
from sooner.script.origin import Sources, machine_digest
from sooner.script.outcomes import Outcome
from sooner.script.settings import Settings

# Writing takes at most this share of the run's time. News may go beyond that, by so many seconds.
_SHARE_OF_TIME, _SECONDS_FOR_NEWS = 0.001, 0.03
_SLOWEST_WRITE, _MOST_NETWORKS = 0.05, 20


class Recorder:
    """`outcomes` tells what has become of the script's models so far."""

    def __init__(
        self,
        settings: Settings,
        meter: Meter,
        outcomes: Callable[[], list[Outcome]],
        note: Callable[[str], None],
    ) -> None:
        self._meter, self._outcomes, self._note = meter, outcomes, note
        self.record, self.sources = settings.new_record(), Sources()
        self.record.started, self.record.curve = time.time(), meter.curve
        self._pattern = None if settings.score is None else scores.compiled(settings.score)
        self._paths = [] if settings.json_path is None else [Path(settings.json_path)]
        self._lacks_path = self.has_history = settings.record is not None and store.is_recording()
        self.totals: Totals | None = None
        self._spent = self._spent_on_news = 0.0
        self.sources.look()  # at exit, `__main__` no longer knows its file

    def hear(self, output: str) -> None:
        if self._pattern is None or not (matches := scores.matches_in(output, self._pattern)):
            return
        marks, update = self.record.scores, self._meter.updates
        self.record.score = value = scores.number_in(matches[-1])
        if value is not None:
            is_close = len(marks) > 1 and update <= marks[-2].update * (1 + RESOLUTION)
            if is_close or (marks and update == marks[-1].update):
                marks.pop()
            marks.append(Score(update, round(self._meter.seconds, 4), value))
        self.save(is_news=True)

    def save(self, *, is_news: bool) -> None:
        """Unless writing has used up its time."""
        if not (self._meter.updates and (self._paths or self._lacks_path)):
            return
        is_due = self._spent <= _SHARE_OF_TIME * self._meter.seconds
        if is_due or (is_news and self._spent_on_news < _SECONDS_FOR_NEWS):
            start = time.perf_counter()
            self.bring_up_to_date()
            self.write()
            # One slow write, as to a busy disk, must not stop the next ones for hours.
            seconds = min(time.perf_counter() - start, _SLOWEST_WRITE)
            self._spent += seconds * is_due
            self._spent_on_news += seconds * (not is_due)

    def finish(self, status: Status) -> None:
        self._meter.finish()
        self.bring_up_to_date()
        self.sources.look()
        self.record.status, self.record.source = status, self.sources.digest
        self.record.machine = machine_digest()
        if self._pattern and self.record.updates and self.record.score is None:
            self._note(f"--score {self._pattern.pattern!r} found no final score in the output")

    def bring_up_to_date(self) -> None:
        record, outcomes = self.record, self._outcomes()
        record.updates = max([self._meter.updates, *(outcome.updates for outcome in outcomes)])
        record.seconds, record.networks = round(self._meter.seconds, 4), _networks(outcomes)
        record.level = outcomes[0].level if outcomes else "none"
        record.is_resumed = any(outcome.is_resumed for outcome in outcomes)
        if figures := [outcome.figures for outcome in outcomes if outcome.figures]:
            self._add_up(figures)
        elif outcomes and not any(outcome.has_plan for outcome in outcomes):
            self._note_gain(1.0, -self._meter.own_since)

    def _add_up(self, figures: list[Figures]) -> None:
        record, meter = self.record, self._meter
        own = meter.own_since + sum(network.overhead for network in figures)
        seconds = max(meter.training_seconds - own, 0.1 * meter.training_seconds)
        # That of a sweep's earlier models lies before the last update.
        seconds += figures[-1].final_validation
        self.totals = totals = Totals(figures, seconds, record.updates)
        record.shares = {phase: round(share, 3) for phase, share in totals.shares.items()}
        if totals.gain is not None:
            self._note_gain(totals.gain, totals.saved - own)

    def _note_gain(self, in_training: float, seconds_saved: float) -> None:
        meter, self.record.gain = self._meter, round(in_training, 3)
        if meter.launched is not None and (whole := time.time() - meter.launched) > 0:
            plain = whole + seconds_saved - meter.own_before
            self.record.script_gain = round(max(plain, 0.0) / whole, 3)

    def write(self) -> None:
        """A record that cannot be written never ends the training."""
        try:
            if self._lacks_path:
                self._lacks_path = False
                self._paths.append(store.new_path(self.record.script))
        except OSError as error:
            self._give_up(store.folder(), error)
        text = self.record.as_json() if self._paths else ""
        for path in list(self._paths):
            try:
                store.write_privately(path, text)
            except OSError as error:
                self._paths = [other for other in self._paths if other != path]
                self._give_up(path, error)

    def _give_up(self, path: Path, error: OSError) -> None:
        self._note(
            f"the run's record cannot be written to {str(path)!r} ({error.strerror}); choose "
            "another place with SOONER_CACHE_DIR or --json, or set SOONER_RECORD=0"
        )


def _networks(outcomes: Iterable[Outcome]) -> list[Network]:
    networks: dict[str, Network] = {}
    for outcome in outcomes:
        plan = json.dumps(outcome.plan, default=str)
        if (network := networks.get(key := f"{outcome.name}{outcome.applied}{plan}")) is None:
            network = networks[key] = Network(
                outcome.name, 0, 0, 0, outcome.applied, outcome.changing, json.loads(plan)
            )
        network.copies += 1
        network.parameters = max(network.parameters, outcome.parameters)
        network.updates = max(network.updates, outcome.updates)
    return sorted(networks.values(), key=lambda network: -network.updates)[:_MOST_NETWORKS]
