"""What one process says and stores of its run: at the start, on the way and at the end."""

import contextlib
import itertools
import multiprocessing.util
import os
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from sooner._system import die_with_parent
from sooner.records import store
from sooner.records.advice import advise
from sooner.records.record import Status
from sooner.script.meter import Meter
from sooner.script.outcomes import Handover, Outcome
from sooner.script.recorder import Recorder
from sooner.script.settings import Settings
from sooner.script.streams import Listener, say
from sooner.script.telling import summary_lines
from sooner.script.tracebacks import status_at_exit

if TYPE_CHECKING:
    from sooner.run import Run
    from sooner.script.reporter import Reporter

# `sooner explain` watches at least and at most so many updates.
_LEAST_UPDATES, _MOST_UPDATES = 16, 120
# The advice rests on so many of the script's newest runs.
_MOST_EARLIER_RUNS = 50
# What timing plain PyTorch may cost, and after how many updates a run that goes on does it.
# The end may be too late: a model that the collector frees cannot be timed.
_FREE_SECONDS, _SHARE_OF_TIME, _UPDATES_TO_MEASURE = 0.05, 0.005, 32


class Journal:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.meter = settings, Meter(self._at_point)
        self._reporters: weakref.WeakSet[Reporter] = weakref.WeakSet()
        self._dropped: list[Outcome] = []
        self._plain: dict[int, Outcome] = {}
        self._notes: dict[str, None] = {}
        self._recorder: Recorder | None = None
        self._listener: Listener | None = None
        self._process: int | None = None
        self._rank, self._measuring = 0, 0.0

    @property
    def _speaks(self) -> bool:
        return self.settings.first_process is not None and self._rank <= 0

    def begin(self) -> None:
        """At any sign of training."""
        is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if is_grouped else int(os.environ.get("RANK", 0))
        if self._process != os.getpid():
            if self._process is not None:  # what a fork has inherited is its parent's run
                self._start_anew()
            self._process = os.getpid()
            with contextlib.suppress(OSError):
                os.mkdir(self.settings.folder, 0o700)
                # The first process to train also counts the time of its launcher.
                self.meter.launched = self.settings.new_record().started or None
            if self.settings.first_process is None:
                die_with_parent()
            # Unlike `atexit`, this also runs in a process that multiprocessing has forked.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        if self._recorder is None:
            self._recorder = Recorder(self.settings, self.meter, self._outcomes, self.note)
            self._listener = None if self.settings.score is None else Listener(self._hear)

    def note(self, text: str) -> None:
        """Said at once, since a long run is worth stopping over it."""
        self.begin()
        if text not in self._notes:
            self._notes[text] = None
            if self._speaks:
                say(f"sooner: {text}.")

    def follow(self, name: str, run: "Run", so_far: Outcome | None) -> None:
        from sooner.script.reporter import Reporter

        self.begin()
        self.meter.start()
        self._reporters.add(reporter := Reporter(name, run, self._hand_in, self._measure))
        if so_far is not None and self._plain.pop(id(so_far), None) is not None:
            reporter.plain_updates = so_far.updates

    def count_plain_update(self, outcome: Outcome) -> None:
        """Of a model that has no plan yet."""
        if id(outcome) not in self._plain:
            self._plain[id(outcome)], outcome.updates = outcome, 0
        outcome.updates += 1

    @property
    def runs(self) -> "list[Run]":
        return [reporter.run for reporter in self._live()]

    def _live(self) -> "list[Reporter]":
        while True:  # until no other thread adds one meanwhile
            with contextlib.suppress(RuntimeError):
                return [reporter for reporter in self._reporters if not reporter.is_finished]

    def _outcomes(self) -> list[Outcome]:
        live = (reporter.outcome() for reporter in self._live())
        outcomes = [*list(self._plain.values()), *self._dropped, *live]
        return [outcome for outcome in outcomes if outcome.updates]

    def _hand_in(self, reporter: "Reporter") -> None:
        from sooner.run import report_lines

        if (outcome := reporter.outcome()).updates:
            self._announce(reporter)
            if self.settings.full_report or self.settings.first_process is None:
                outcome.report = "\n".join(report_lines(reporter.run))
            self._dropped.append(outcome)

    def _measure(self, reporter: "Reporter") -> None:
        """Times plain PyTorch for the gain. Of a sweep's models, only as many as cost little."""
        from sooner.summary import measure_plain

        is_wanted = self._speaks or self.settings.stops_early
        if is_wanted and self._measuring <= _FREE_SECONDS + _SHARE_OF_TIME * self.meter.seconds:
            start = time.perf_counter()
            with self.meter.own_work():
                measure_plain(reporter.runtime)
            self._measuring += time.perf_counter() - start

    def _hear(self, output: str) -> None:
        if self._recorder is not None and self._rank <= 0 and self._process == os.getpid():
            self._recorder.hear(output)

    def _at_point(self) -> None:
        if self._recorder is None or self._process != os.getpid():
            self.begin()
        assert self._recorder is not None
        is_news = sum(map(self._announce, self._live())) > 0
        for reporter in self._live():
            if reporter.run.updates >= _UPDATES_TO_MEASURE:
                self._measure(reporter)
        if self._speaks:
            self._recorder.save(is_news=is_news or self.meter.updates == 2)
        if self.settings.stops_early and self._has_seen_enough():
            self._at_exit()
            os._exit(0)  # so that the script does not go on to save a model that it has not trained

    def _announce(self, reporter: "Reporter") -> bool:
        """Returns whether that was news."""
        if not (self._speaks and (changing := reporter.changing)):
            return False
        text = f"from here on {reporter.name} trains with {', '.join(changing)}, which "
        text += f"{'change' if changing[1:] else 'changes'} the algorithm"
        if text in self._notes:
            return False
        self.note(text)
        return True

    def _has_seen_enough(self) -> bool:
        from sooner.summary import is_settled

        if self.meter.updates < _LEAST_UPDATES:
            return False
        are_settled = (is_settled(reporter.runtime) for reporter in self._live())
        return self.meter.updates >= _MOST_UPDATES or all(are_settled)

    def _at_exit(self) -> None:
        status, is_idle = status_at_exit(), not (self.meter.updates or self._outcomes())
        if self._speaks and self._recorder and is_idle and not self._notes and status != "failed":
            say("sooner: the script trained no model, since no optimizer made a step.")
        self.conclude(status)

    def conclude(self, status: Status) -> None:
        """At the end of the script, or of a notebook's cell."""
        if (recorder := self._recorder) is None:
            return
        if self._listener is not None:
            self._listener.close()
        # A device that has failed must not hide the script's own error.
        with contextlib.suppress(*[RuntimeError] * (status == "failed")):
            self._measuring = 0.0
            for reporter in self._live() if status != "failed" else ():
                self._measure(reporter)
            recorder.finish(status)
        for reporter in self._live():
            self._hand_in(reporter)
            reporter.count_anew()
        self._dropped += self._plain.values()
        if self.settings.first_process is None:
            self._hand_over(recorder)
        elif self._speaks:
            self._tell(recorder, status)
        self._start_anew()

    def _start_anew(self) -> None:
        self._dropped, self._notes, self._recorder, self._listener = [], {}, None, None
        self._plain = {}
        self.meter.restart()
        self.meter.launched = None

    def _hand_over(self, recorder: Recorder) -> None:
        record = recorder.record
        handover = Handover(
            *(self._dropped, list(self._notes), record.seconds, recorder.sources.files),
            *(record.source, record.machine),
            [[score.update, score.seconds, score.value] for score in record.scores],
        )
        handover.save(Path(self.settings.folder, f"{os.getpid()}.json"))

    def _tell(self, recorder: Recorder, status: Status) -> None:
        record = recorder.record
        if record.updates:
            recorder.write()
        if status == "failed" or not self._dropped:
            return
        earlier = store.newest(record.script, self.note) if recorder.has_history else iter(())
        others = (other for other in earlier if other.started != record.started)
        advice = advise(record, itertools.islice(others, _MOST_EARLIER_RUNS))
        say(*summary_lines(self._dropped, recorder.totals, record.script_gain, advice))
