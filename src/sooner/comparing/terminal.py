"""A comparison's progress and table, for a terminal."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sooner.comparing.comparison import Arm, Comparison
from sooner.errors import printable
from sooner.records.words import duration

HEADINGS = ("Recipe", "Steps", "Time", "Score", "Sooner", "Outcome")


def plain_console(*, stderr: bool = False) -> Console:
    """Names and errors are the user's text, not markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def cells(arm: Arm) -> list[str]:
    return [
        printable(arm.name),
        "" if arm.steps is None else f"{arm.steps:,}",
        "" if arm.seconds is None else duration(arm.seconds),
        "" if arm.score is None else f"{arm.score:.4g}",
        "" if arm.gain is None else f"{arm.gain:.2f}×",
        printable(arm.outcome),
    ]


@contextlib.contextmanager
def progress(seconds_left: Callable[[], float | None]) -> Iterator[Callable[[str], None]]:
    """Yields what announces a run: in one changing line on a terminal, else in a line each."""
    console, count = plain_console(stderr=True), 0
    with console.status("") if console.is_terminal else contextlib.nullcontext() as status:

        def announce(run: str) -> None:
            nonlocal count
            count, left = count + 1, seconds_left()
            line = (
                f"run {count}: {printable(run)}{f'; about {duration(left)} left' if left else ''}"
            )
            status.update(Text(line)) if status else console.print(line, soft_wrap=True)

        yield announce


def show(comparison: Comparison) -> None:
    console, table = plain_console(), Table()
    for index, heading in enumerate(HEADINGS):
        is_figure = 0 < index < len(HEADINGS) - 1
        table.add_column(
            heading, justify="right" if is_figure else "left", overflow="fold", no_wrap=is_figure
        )
    for arm in comparison.arms:
        table.add_row(*map(Text, cells(arm)))
    console.print(table)
    for line in (comparison.verdict, *comparison.notes):
        console.print(printable(line), soft_wrap=True)
