"""What the trainers' loggers get. It is all numbers, since some loggers refuse text."""

from collections.abc import Sequence
from typing import Any

from sooner.run import Run, runtime_behind
from sooner.summary import totals_of


def metrics_of(runs: Sequence[Run]) -> dict[str, float]:
    """The gain, and 1 for each method that is applied."""
    metrics = {f"sooner/applied/{name}": 1.0 for run in runs for name in run.applied}
    if (totals := totals_of([runtime_behind(run) for run in runs])) and totals.gain is not None:
        metrics["sooner/gain"] = round(totals.gain, 3)
    return metrics


def log_to_lightning(trainer: Any, runs: Sequence[Run]) -> None:
    """For a trainer of the package `lightning` or `pytorch_lightning`."""
    for logger in trainer.loggers if (metrics := metrics_of(runs)) else ():
        logger.log_metrics(dict(metrics), step=trainer.global_step)
