"""`%load_ext sooner`, which does in a notebook what `sooner run` does for a script."""

import argparse
import os
import shlex
from typing import TYPE_CHECKING, Any, NoReturn

from sooner.cli import run
from sooner.errors import ConfigError
from sooner.records.command import Command, script_named
from sooner.script import start
from sooner.script.settings import Settings
from sooner.script.streams import say
from sooner.script.tracebacks import status_after

if TYPE_CHECKING:
    from sooner.script.discovery import Discovery


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"%sooner: {message}. It takes the options of sooner run.")


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._discovery: Discovery | None = None
        # Those of `sooner run notebook.ipynb` hold until the notebook gives its own.
        self._settings = Settings.of_this_process() or self._parsed("")
        self._is_on = False
        start.watch(self._settings, self._take)

    def _parsed(self, line: str) -> Settings:
        run.add_options(parser := _Parser("%sooner", allow_abbrev=False, add_help=False))
        arguments = parser.parse_args(shlex.split(line))
        if arguments.retune:
            os.environ[run.RETUNE] = "1"
        names = self._shell.user_ns
        name = names.get("__vsc_ipynb_file__") or names.get("__session__") or names.get("__file__")
        command, outer = (
            Command(script_named(str(name or "notebook")), []),
            Settings.of_this_process(),
        )
        return run.settings_for(arguments, command, outer.folder if outer else "")

    def _take(self, discovery: "Discovery") -> None:
        from torch.optim import Optimizer

        self._discovery = discovery
        discovery.session.is_on = self._is_on
        discovery.session.configure(self._settings)
        for value in list(self._shell.user_ns.values()):
            if issubclass(type(value), Optimizer):  # from a cell before this one
                discovery.expect(value)

    def configure(self, line: str) -> None:
        """%sooner --level fast --epochs 3: the options of `sooner run`, for the next models."""
        from sooner.script.session import require_usable

        require_usable((settings := self._parsed(line)).options)
        self._settings = settings
        if self._discovery is not None:
            self._take(self._discovery)

    def turn(self, *, on: bool) -> None:
        if on != self._is_on:
            self._is_on, events = on, self._shell.events
            (events.register if on else events.unregister)("post_run_cell", self._after_cell)
        if self._discovery is not None:
            self._take(self._discovery)
            if not on:
                self._discovery.dismiss()

    def _after_cell(self, result: Any) -> None:
        if self._discovery is not None:
            self._discovery.session.journal.conclude(status_after(result and result.error_in_exec))


_extensions: list[_Extension] = []


def load(shell: Any) -> None:
    if not _extensions:
        _extensions.append(_Extension(shell))
        shell.register_magic_function(_extensions[0].configure, "line", "sooner")
    _extensions[0].turn(on=True)


def unload() -> None:
    for extension in _extensions:
        extension.turn(on=False)
    say("sooner: no further model is boosted. sooner.remove(model) frees one that is.")
