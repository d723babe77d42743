"""A comparison's runs of an unedited script."""

import contextlib
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sooner._system import die_with_parent
from sooner.comparing.processes import KEPT_OUTPUT, cause_of_end
from sooner.comparing.recipes import PLAIN_RECIPE, Recipe, as_config, fits_a_config
from sooner.comparing.remembered import remembered
from sooner.comparing.tasks import digest_of
from sooner.errors import ConfigError, TaskError
from sooner.records import scores
from sooner.records.command import SOURCE_SUFFIXES
from sooner.records.record import Record
from sooner.script.outcomes import Handover
from sooner.script.settings import NO_TRAINING, Settings

_STEPS, _SEED = "{steps}", "{seed}"
_SECONDS_TO_END, _SHORTFALL = 3, 0.02


class Script:
    def __init__(self, words: Sequence[Any], score: str | None, short_steps: int) -> None:
        self._words, self._short_steps = [str(word) for word in words], short_steps
        if not any(_STEPS in word for word in self._words):
            raise ConfigError(
                "The command has no {steps}; put it where the script takes its length, as in "
                "--epochs {steps}."
            )
        self._pattern = scores.compiled(score)
        if shutil.which(self._words[0]) is None:
            raise ConfigError(f"{self._words[0]!r} is no program; start the command with python.")
        scripts = [word for word in self._words[1:] if word.endswith(".py") and word[0] != "-"]
        if scripts and not os.path.exists(scripts[0]):
            raise ConfigError(f"The script {scripts[0]!r} does not exist; give its path from here.")
        self.label = shlex.join(self._words)
        self.identity = hashlib.sha256(
            ascii((self._words, score, os.getcwd())).encode()
        ).hexdigest()
        paths = (Path(word) for word in self._words if word.endswith(SOURCE_SUFFIXES))
        self.files = [path.absolute() for path in paths if os.path.isfile(path)]
        # The updates of the first plain run of each length. The keys are text, as in JSON.
        self.update_counts: dict[str, int] = {}
        # The last run that was made: what it handed over, and how long it took besides training.
        self._last: tuple[Handover, float] | None = None

    def updates_in(self, steps: int) -> int:
        """On the line through the short run and the first full one, as some loops start late."""
        (short, few), (full, many) = [(int(k), v) for k, v in self.update_counts.items()][:2]
        return max(1, round(few + (many - few) * (steps - short) / (full - short)))

    def measure(
        self, recipe: Recipe, steps: int, seed: int, timeout: float | None
    ) -> dict[str, Any]:
        if not fits_a_config(recipe) or recipe.get("example") is not None:
            raise ConfigError("A script's recipes must fit a config: no example, no own method.")
        if not self.update_counts and (failure := self._check(timeout)):
            return failure
        is_counted = len(self.update_counts) > 1
        config = as_config(recipe, self.updates_in(steps) if is_counted else None)
        record = self._remembered(recipe, steps) if seed == 0 else None
        answer = self._answer_from(record) if record else self._run(config, steps, seed, timeout)
        updates = answer.pop("updates", None)
        if not is_counted and updates is not None:
            if updates <= (few := next(iter(self.update_counts.values()))):
                raise ConfigError(
                    f"The script made {few} updates in its short run and {updates} with {{steps}} "
                    f"at {steps}; put {{steps}} on the argument that sets its length."
                )
            self.update_counts[str(steps)] = updates
        answer.pop("is_usage", None)
        return answer

    def remembers(self, recipe: Recipe, steps: int) -> bool:
        return self._remembered(recipe, steps) is not None

    def _remembered(self, recipe: Recipe, steps: int) -> Record | None:
        if self._last is None:
            return None
        record = remembered(self._filled(steps, 0), recipe, self._pattern.pattern, self._last[0])
        # A script that was told to stop, as by a scheduler, also ends without an error.
        known, updates = max(self.update_counts.items(), key=lambda count: count[1])
        least = (1 - _SHORTFALL) * updates * steps / int(known)
        return record if record and record.networks[0].updates >= least else None

    def _answer_from(self, record: Record) -> dict[str, Any]:
        assert self._last is not None
        return {
            "score": record.score,
            "seconds": record.seconds,
            "wall_seconds": record.seconds + self._last[1],
            "updates": record.networks[0].updates,
            "applied": record.applied,
            "changing": record.changing,
            "history": [[score.seconds, score.value] for score in record.scores],
            "is_remembered": True,
        }

    def _filled(self, steps: int, seed: int) -> list[str]:
        return [w.replace(_STEPS, str(steps)).replace(_SEED, str(seed)) for w in self._words]

    def _check(self, timeout: float | None) -> dict[str, Any] | None:
        """A short run finds a wrong command early, and warms the caches for the timed ones."""
        answer = self._run(as_config(PLAIN_RECIPE), self._short_steps, 0, timeout)
        if answer.get("timed_out"):
            return answer
        if "error" in answer:
            problem = f"In a short run with {{steps}} at {self._short_steps}, {answer['error']}"
            if answer.get("is_usage"):
                raise ConfigError(
                    f"{problem}; mend that, or raise --short-steps if it needs longer."
                )
            raise TaskError(f"{problem}.\n{answer['traceback']}".strip())
        self.update_counts[str(self._short_steps)] = answer["updates"]
        return None

    def _run(
        self, config: dict[str, Any], steps: int, seed: int, timeout: float | None
    ) -> dict[str, Any]:
        shift, start = (
            None if any(_SEED in word for word in self._words) else seed,
            time.monotonic(),
        )
        options = {"config": config, "seed": seed}
        settings = Settings(options, seed_shift=shift, score=self._pattern.pattern)
        status, output, record = run_script(self._filled(steps, seed), settings, timeout)
        failure = {"traceback": output[-KEPT_OUTPUT:], "timed_out": status is None}
        if status != 0:
            return {"error": cause_of_end(status, timeout), **failure}
        if record is None or not record.updates:
            reason = record.notes[0] if record and record.notes else NO_TRAINING
            return {"error": reason, "is_usage": True, **failure}
        try:
            score = scores.score_in(output, self._pattern)
        except scores.NoScore as error:
            return {"error": str(error), "is_usage": True, **failure}
        outcomes, self._last = record.outcomes, (record, time.monotonic() - start - record.seconds)
        return {
            "score": score,
            "seconds": record.seconds,
            "updates": record.updates,
            "applied": list(dict.fromkeys(name for o in outcomes for name in o.applied)),
            "changing": list(dict.fromkeys(name for o in outcomes for name in o.changing)),
            "report": "\n\n".join(outcome.report for outcome in outcomes),
            "history": [[seconds, value] for _, seconds, value in record.scores],
            "sources": {file: digest_of(file) for file in record.files},
        }


def run_script(
    words: list[str], settings: Settings, timeout: float | None
) -> tuple[int | None, str, Handover | None]:
    """As `_execute`, with what the process that trained most has handed over."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        status, output = _execute(words, replace(settings, folder=folder).environment(), timeout)
        found = [Handover.load(path) for path in sorted(Path(folder).glob("*.json"))]
    return status, output, max(found, key=lambda one: (one.updates, one.seconds), default=None)


def _execute(
    words: list[str], environment: dict[str, str], timeout: float | None
) -> tuple[int | None, str]:
    """The exit status, or None after the timeout, and both streams in the order of writing."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**environment, "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout)
        finally:
            _end(process)
        log.seek(0)
        return status, log.read().decode(errors="replace")


def _end(process: "subprocess.Popen[bytes]") -> None:
    """With whatever it has started. A launcher such as torchrun gets time to end its workers."""
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)
    finally:
        process.kill()
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
