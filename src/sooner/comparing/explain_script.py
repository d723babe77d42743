"""`sooner explain` on an unedited script, which is ended once each level has settled."""

from typing import Any

from sooner.comparing.processes import KEPT_OUTPUT, cause_of_end
from sooner.comparing.scripts import run_script
from sooner.errors import ConfigError, TaskError
from sooner.figures import Totals
from sooner.script.settings import NO_TRAINING, Settings
from sooner.script.telling import summary_lines


def explain_script(command: list[str], steps: int | None, timeout: float | None) -> str:
    lines = []
    for level in ("safe", "fast"):
        options: dict[str, Any] = {"level": level, "skip": ["compile"]}
        options |= {} if steps is None else {"total_steps": steps}
        status, output, handover = run_script(command, Settings(options, stops_early=True), timeout)
        if handover is None or not handover.updates:
            if status != 0:
                problem = f"The script failed: {cause_of_end(status, timeout)}."
                raise TaskError(f"{problem}\n{output[-KEPT_OUTPUT:]}".strip())
            reason = handover.notes[0] if handover and handover.notes else NO_TRAINING
            raise ConfigError(f"There is nothing to explain: {reason}.")
        networks = [outcome.figures for outcome in handover.outcomes if outcome.figures]
        lines += summary_lines(handover.outcomes, Totals.of_one_loop(networks), None, None)
        lines += [*(f"Note: {note}." for note in handover.notes), ""]
    return "\n".join([*lines, "Compilation is not tried here, since that takes minutes."])
