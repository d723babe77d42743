"""The process of one run. On Linux it is forked from a server that has imported torch already."""

import importlib
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from sooner._system import die_with_parent
from sooner.errors import ConfigError, summarize

REQUEST, ANSWER, LOG = "request", "answer.json", "log"
CAN_FORK = sys.platform == "linux"


class Misuse(Exception):
    """The task does not keep to its contract. The message says how."""


def _answer(folder: Path) -> None:
    """The request is the parent's own pickle: a task's source, a function, and its arguments."""
    answer: dict[str, Any]
    is_loaded = False
    try:
        with (folder / REQUEST).open("rb") as file:
            source = pickle.load(file)
            task, is_loaded = source.load(), True
            function, arguments = pickle.load(file)
        answer = function(task, source, *arguments)
    except Misuse as error:
        answer = {"error": str(error)}
    except BaseException as error:
        is_usage = isinstance(error, ConfigError) and not is_loaded
        problem = str(error) if is_usage else _problem(error)
        answer = {"error": problem, "traceback": traceback.format_exc(), "is_usage": is_usage}
    (folder / ANSWER).write_text(json.dumps(answer), "utf-8")
    sys.stdout.flush()
    sys.stderr.flush()


def _problem(error: BaseException) -> str:
    """Our own errors stay whole, since they end with their remedy."""
    return (str(error) if isinstance(error, ConfigError) else summarize(error)).removesuffix(".")


def _serve() -> None:
    """Reads folders. For each, it writes the run's process id, and then its exit status."""
    die_with_parent()
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for module in ("torch._dynamo", "sooner.comparing.measuring"):
        importlib.import_module(module)
    while line := sys.stdin.readline():
        folder = Path(json.loads(line))
        if not (child := os.fork()):
            try:
                os.setsid()
                die_with_parent()
                print(os.getpid(), file=replies)
                replies.close()
                log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
                    os.dup2(source, target)
                _answer(folder)
            finally:
                os._exit(0)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.killpg(child, signal.SIGKILL)  # whatever the task has left running
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)


def main() -> None:
    _answer(Path(sys.argv[1])) if sys.argv[1:] else _serve()
