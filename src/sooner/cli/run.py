"""`sooner run`."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from sooner.cli import programs, values
from sooner.errors import ConfigError
from sooner.records import scores, store
from sooner.records.command import Command, describe, hashed
from sooner.records.record import Record
from sooner.script.settings import Settings

RETUNE = "SOONER_RETUNE"


def add_commands(commands: Any) -> None:
    summary = "run a training script, unedited, with its models boosted"
    run = commands.add_parser(
        "run",
        help=summary,
        description=f"{summary}. These options come before the script, and its own after it",
        usage="sooner run [options] (SCRIPT | NOTEBOOK | -m MODULE | COMMAND) [its arguments]",
        allow_abbrev=False,
    )
    run.set_defaults(run=_run)
    add_options(run)
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, not a file")
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_options(parser: argparse.ArgumentParser) -> None:
    """A notebook's `%sooner` takes the same."""
    parser.add_argument("--level", choices=values.LEVELS, help="(default: safe)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--total-steps", type=values.count, help="the updates that the script makes"
    )
    length.add_argument("--epochs", type=values.count, help="or its passes through its DataLoader")
    parser.add_argument("--config", type=Path, help="a JSON, YAML or TOML file")
    parser.add_argument(
        "--skip", action="append", metavar="METHOD", help="leave a method out; may be repeated"
    )
    parser.add_argument("--report", action="store_true", help="also say what was skipped, and why")
    parser.add_argument(
        "--score", metavar="PATTERN", help="records the script's score, as in 'val_acc=([0-9.]+)'"
    )
    parser.add_argument(
        "--goal", choices=("min", "max"), help="for the score (default: the way in which it moves)"
    )
    parser.add_argument(
        "--json", type=values.json_path, metavar="FILE", help="also write the run's record there"
    )
    parser.add_argument("--retune", action="store_true", help="ignore stored timings")


def settings_for(arguments: argparse.Namespace, command: Command, folder: str = "") -> Settings:
    if arguments.score is not None:
        scores.compiled(arguments.score)
    elif arguments.goal is not None:
        raise ConfigError("--goal needs a score. Add its pattern, as in --score 'acc=([0-9.]+)'.")
    names = ("level", "total_steps", "epochs", "skip")
    options = {key: value for key in names if (value := getattr(arguments, key)) is not None}
    recipe = " ".join(sorted(arguments.skip or ()))
    if arguments.config is not None:
        if not (config := arguments.config.expanduser()).is_file():
            raise ConfigError(f"The config {str(config)!r} does not exist. Give a file's path.")
        options["config"] = str(config.absolute())
        recipe += config.read_bytes().hex()
    key = store.hashing_key()
    record = Record(
        *(command.script, command.arguments, arguments.level or "safe", time.time()),
        told={name: options[name] for name in ("total_steps", "epochs") if name in options},
        options=recipe and hashed(key, recipe),
        pattern="" if arguments.score is None else hashed(key, arguments.score),
        goal=arguments.goal,
    )
    return Settings(
        *(options, folder, os.getpid(), arguments.report),
        record=record.as_json(),
        json_path=arguments.json and str(arguments.json),
        score=arguments.score,
    )


def _run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    command = programs.command_for(words, is_module=arguments.is_module)
    # Only Python, as the first process, would clear that folder away.
    folder = os.path.join(tempfile.gettempdir(), f"sooner-run-{os.urandom(8).hex()}")
    folder = folder if programs.is_python(command[0]) else ""
    settings = settings_for(arguments, describe(words, store.hashing_key()), folder)
    if arguments.json is not None and os.environ.get("RANK", "0") == "0":
        # So that no program takes an earlier run's record for this one's.
        store.write_privately(arguments.json, settings.new_record().as_json())
    environment = settings.environment() | ({RETUNE: "1"} if arguments.retune else {})
    if sys.platform == "win32":  # which cannot replace a process
        # The console sends Ctrl-C to the script too, which may need time to save.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    # The script takes this process over, and with it the signals and the exit status.
    os.execve(command[0], command, environment)
