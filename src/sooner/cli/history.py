"""`sooner history`."""

import argparse
import itertools
import os
import shutil
import sys
import time
from typing import Any

from sooner.cli import values
from sooner.errors import ConfigError, printable
from sooner.records import store
from sooner.records.command import script_named
from sooner.records.record import Record
from sooner.records.words import duration

_HEADINGS = ("Run", "Started", "Script", "Level", "Updates", "Time", "Gain", "Loss", "Score")
_DRAWN_AS_TEXT = 4


def add_commands(commands: Any) -> None:
    summary = "show earlier runs side by side"
    history = commands.add_parser("history", help=summary, description=summary)
    history.set_defaults(run=_run)
    history.add_argument("script", nargs="?", help="a file, module or program (default: all)")
    history.add_argument("--last", type=values.count, default=10, help="runs (default: 10)")
    history.add_argument(
        "--plot", type=values.plot_path, metavar="FILE", help="also save the curves as a picture"
    )


def _run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from sooner.records import advice, plot

    def note(text: str) -> None:
        print(printable(f"sooner: {text}."), file=sys.stderr)

    script = arguments.script and script_named(arguments.script)
    newest = list(itertools.islice(store.newest(script, note), min(arguments.last, sys.maxsize)))
    if not newest:
        if arguments.script is not None:
            raise ConfigError(
                f"No run of {arguments.script!r} is on record. `sooner history` lists all scripts."
            )
        print("No run is on record. Start one with: sooner run train.py")
        return 0
    records = dict(enumerate(reversed(newest), 1))
    print(_table(records))
    # Only one script's curves share a scale.
    own = {number: r for number, r in records.items() if r.script == newest[0].script}
    for curves in plot.curves_of(dict(list(own.items())[-_DRAWN_AS_TEXT:])):
        print(f"\n{plot.as_text(curves, min(100, shutil.get_terminal_size().columns))}")
    if found := advice.advise(newest[0], reversed(list(own.values())[:-1])):
        print(f"\n{printable(found.finding)}.\nNext: {printable(found.remedy)}.")
    if arguments.plot is not None:
        if not (all_curves := plot.curves_of(own)):
            raise ConfigError("These runs have neither a loss nor a score, so there is no plot.")
        plot.save(all_curves, own, arguments.plot)
    return 0


def _table(records: dict[int, Record]) -> str:
    """A run keeps to one line, however narrow the terminal, so that grep finds it."""
    rows = [[*_HEADINGS, "Applied"], *(_cells(*entry) for entry in records.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def _cells(number: int, record: Record) -> list[str]:
    loss = record.curve[-1].loss if record.curve else None
    status = [] if record.status == "finished" else [f"({record.status})"]
    cells = [
        str(number),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(record.started)),
        os.path.basename(record.script),
        record.level,
        f"{record.updates:,}",
        duration(record.seconds),
        "" if record.gain is None else f"{record.gain:.2f}×",
        "" if loss is None else f"{loss:.4g}",
        "" if record.score is None else f"{record.score:.4g}",
        " ".join([*status, ", ".join(record.applied) or "nothing"]),
    ]
    return [printable(cell) for cell in cells]
