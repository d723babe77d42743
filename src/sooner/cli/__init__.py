"""The `sooner` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from sooner.cli import comparing, demo, run, schema
from sooner.errors import ConfigError, TaskError, printable

_FAILED_TASK, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130
_EXAMPLES = """examples:
  sooner run train.py --epochs 3
  sooner demo
  sooner explain train.py:task
  sooner compare train.py:task --steps 1000 --goal max --budget 20m
  sooner compare --steps 20 --goal max --score 'acc=(\\S+)' -- python train.py --epochs {steps}

exit status: 0 for success, 1 if the task failed, 2 for wrong usage"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "sooner",
        description="Reach the same quality sooner.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sooner {version('sooner')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (run, demo, comparing, schema):
        module.add_commands(commands)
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
