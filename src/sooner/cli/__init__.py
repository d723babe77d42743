"""The `sooner` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from sooner.cli import comparing, demo, history, run, schema
from sooner.errors import ConfigError, TaskError, printable

_FAILED_TASK, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130
_EXAMPLES = """examples:
  sooner run train.py --epochs 3
  sooner run --level fast --score 'acc=(\\S+)' --goal max accelerate launch train.py
  sooner history train.py
  sooner demo
  sooner explain train.py --epochs 3
  sooner compare train.py:task --steps 1000 --goal max --budget 20m
  sooner compare --steps 20 --goal max --score 'acc=(\\S+)' -- python train.py --epochs {steps}

exit status: 0 for success, 1 if the task failed, 2 for wrong usage"""


class _Version(argparse.Action):
    """Looking it up would delay every script under `sooner run`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"sooner {version('sooner')}")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sooner",
        description="Reach the same quality sooner.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (run, history, demo, comparing, schema):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments, parser)
    except (TaskError, ConfigError, OSError) as error:
        lines = "\n".join(map(printable, str(error).splitlines()))
        print(f"sooner: {lines}", file=sys.stderr)
        return _FAILED_TASK if isinstance(error, TaskError) else _WRONG_USAGE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
