"""`sooner compare` and `sooner explain`."""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from sooner.cli import programs, values
from sooner.errors import ConfigError, printable

_TASK = """FILE:FUNCTION. The function is task(boost, steps, seed). It calls boost(model,
optimizer), trains for that many steps on a schedule fitted to them, and returns a score"""
_COMMAND = "Or, after --, the command of an unedited script, with {steps} and {seed} in it"


def _recipe(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if text in values.LEVELS:
        return text, {"level": text}
    if not equals or not value:
        raise argparse.ArgumentTypeError(
            f"must be a level, NAME=CONFIG_FILE or NAME=JSON, got {text!r}"
        )
    if not value.lstrip().startswith("{"):
        return name, {"config": Path(value).expanduser()}
    try:
        return name, json.loads(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{value!r} is no JSON ({error})") from None


def add_commands(commands: Any) -> None:
    summary = "find which recipe reaches your task's score soonest"
    compare = commands.add_parser("compare", help=summary, description=summary)
    compare.set_defaults(run=_compare)
    compare.add_argument("--steps", type=values.count, required=True, help="of the plain run")
    compare.add_argument("task", nargs="+", help=f"{_TASK}. {_COMMAND}")
    compare.add_argument(
        "--score", metavar="PATTERN", help="finds a script's score, as in 'val_acc=([0-9.]+)'"
    )
    compare.add_argument(
        "--short-steps", type=values.count, help="of a script's first run (default: a tenth)"
    )
    compare.add_argument("--goal", choices=("min", "max"), required=True, help="for the score")
    compare.add_argument(
        "--recipe",
        type=_recipe,
        action="append",
        default=[],
        metavar="RECIPE",
        help="""one more recipe: a level such as O1, or a name with a config file or with boost's
        arguments, as in mine='{"level": "fast"}'""",
    )
    compare.add_argument("--only", action="store_true", help='leave out "safe" and "fast"')
    compare.add_argument("--seeds", type=values.count, default=3, help="(default: 3)")
    compare.add_argument("--budget", type=values.seconds, help="the most time to spend, as 20m")
    compare.add_argument(
        "--out",
        type=Path,
        default="sooner-compare",
        help="resumed if it exists (default: sooner-compare)",
    )

    summary = "show where a step's time goes, and what each level would apply"
    explain = commands.add_parser(
        "explain",
        help=summary,
        description=f"{summary}. These options come before a script, and its own after it",
        usage="sooner explain [options] (FILE:FUNCTION | SCRIPT | -m MODULE | COMMAND) [arguments]",
        allow_abbrev=False,
    )
    explain.set_defaults(run=_explain)
    _add_explain_options(explain)
    explain.add_argument("-m", dest="is_module", action="store_true", help="a module, not a file")
    explain.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    _add_timeout(compare)


def _add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=values.seconds, help="after which a run counts as hung")


def _add_explain_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=values.count, help="the updates of your usual run (a function's: 1000)"
    )
    _add_timeout(parser)


def _compare(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from sooner.comparing import api, terminal
    from sooner.comparing.recipes import DEFAULT_RECIPES

    own = dict(arguments.recipe)
    if len(own) < len(arguments.recipe):
        raise ConfigError("Two recipes have the same name. Give each its own.")
    if arguments.only and not own:
        raise ConfigError("--only leaves no recipe. Add one with --recipe.")
    options = {
        key: getattr(arguments, key)
        for key in ("steps", "goal", "seeds", "budget", "timeout", "out", "score", "short_steps")
    }
    is_script = len(arguments.task) > 1 or arguments.score is not None
    task = arguments.task if is_script else arguments.task[0]
    try:
        recipes = own if arguments.only else DEFAULT_RECIPES | own
        comparison = api.compare(task, recipes=recipes, progress=True, **options)
    except KeyboardInterrupt:
        print("sooner: stopped. The same command goes on from the finished runs.", file=sys.stderr)
        raise
    terminal.show(comparison)
    print(printable(f"Report: {arguments.out / api.REPORT_NAME}"))
    if comparison.config is not None:
        path = str(arguments.out / api.CONFIG_NAME)
        use = f"sooner.boost(model, optimizer, config={path!r})"
        if is_script:
            steps = next(arm.steps for arm in comparison.arms if arm.name == comparison.best)
            use = _boosted_command([word.replace("{steps}", str(steps)) for word in task], path)
        print(printable(f"To use it: {use}"))
    recipe_arms = [arm for arm in comparison.arms if arm.name in recipes]
    return int(all(arm.outcome.startswith("failed") for arm in recipe_arms))


def _boosted_command(words: list[str], config: str) -> str:
    words = [word.replace("{seed}", "0") for word in words]
    if Path(words[0]).name.startswith("python") and (words[1] == "-m" or words[1][:1] != "-"):
        words = words[1:]
    return shlex.join(["sooner", "run", "--config", config, *words])


def _explain(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if words and ":" in words[0] and not Path(words[0]).exists():
        from sooner.comparing.explain import explain
        from sooner.comparing.tasks import TaskSource

        # A function has no arguments of its own, so ours may also follow it.
        _add_explain_options(later := argparse.ArgumentParser("sooner explain FILE:FUNCTION"))
        later.parse_args(words[1:], arguments)
        text = explain(TaskSource.from_text(words[0]), arguments.steps or 1000, arguments.timeout)
    else:
        command = programs.command_for(words, is_module=arguments.is_module)
        from sooner.comparing.explain_script import explain_script

        text = explain_script(command, arguments.steps, arguments.timeout)
    print("\n".join(map(printable, text.splitlines())))
    return 0
