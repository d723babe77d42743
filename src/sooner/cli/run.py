"""`sooner run`."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sooner.cli import values
from sooner.errors import ConfigError
from sooner.script.settings import Settings


def add_commands(commands: Any) -> None:
    summary = "run a training script, unedited, with its models boosted"
    run = commands.add_parser(
        "run",
        help=summary,
        description=f"{summary}. These options come before the script, and its own after it",
        usage="sooner run [options] (SCRIPT | -m MODULE) [its arguments]",
        allow_abbrev=False,
    )
    run.set_defaults(run=_run)
    run.add_argument("--level", choices=values.LEVELS, help="(default: safe)")
    length = run.add_mutually_exclusive_group()
    length.add_argument(
        "--total-steps", type=values.count, help="the updates that the script makes"
    )
    length.add_argument("--epochs", type=values.count, help="or its passes through its DataLoader")
    run.add_argument("--config", type=Path, help="a JSON, YAML or TOML file")
    run.add_argument(
        "--skip", action="append", metavar="METHOD", help="leave a method out; may be repeated"
    )
    run.add_argument("--report", action="store_true", help="also say what was skipped, and why")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, not a file")
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    _require_script(words, arguments.is_module)
    options = {key: getattr(arguments, key) for key in ("level", "total_steps", "epochs", "skip")}
    if arguments.config is not None:
        if not (config := arguments.config.expanduser()).is_file():
            raise ConfigError(f"The config {str(config)!r} does not exist. Give a file's path.")
        options["config"] = str(config.absolute())
    settings = Settings(
        {key: value for key, value in options.items() if value is not None},
        os.path.join(tempfile.gettempdir(), f"sooner-run-{os.urandom(8).hex()}"),
        first_process=os.getpid(),
        full_report=arguments.report,
    )
    command = [sys.executable, *_python_options(), *["-m"] * arguments.is_module, *words]
    if sys.platform == "win32":  # which cannot replace a process
        return subprocess.call(command, env=settings.environment())
    # The script takes this process over, and with it the signals and the exit status.
    os.execve(sys.executable, command, settings.environment())


def _require_script(words: list[str], is_module: bool) -> None:
    if not words:
        raise ConfigError("Name the script to run, as in: sooner run train.py --epochs 3")
    if is_module:
        package = words[0].partition(".")[0]
        if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
            raise ConfigError(f"There is no module {words[0]!r} here or among those installed.")
    elif not os.path.exists(words[0]):
        is_python = os.path.basename(words[0]).startswith("python")
        remedy = "leave it out" if is_python else "give the path of your training script"
        raise ConfigError(f"The script {words[0]!r} does not exist; {remedy}.")


def _python_options() -> list[str]:
    """Those of `python -u -m sooner`, which is how torchrun starts it."""
    before = sys.orig_argv[1 : -len(sys.argv)]
    if before[-1:] != ["-m"]:
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ConfigError("sooner run cannot reach a script under -E, -I or -S. Leave that out.")
    return before[:-1]
