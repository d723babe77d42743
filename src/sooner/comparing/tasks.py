"""The user's task, in a form that another process can find again."""

import functools
import hashlib
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from sooner._system import imported_files
from sooner.errors import ConfigError, ConfigTypeError, suggest, summarize

Task = Callable[[Callable[..., Any], int, int], float]

_SIGNATURE = "def task(boost, steps, seed)"
# True in a run's process while it imports the user's file.
is_importing = False


class ReachedCompare(BaseException):
    """The user's script calls `compare` at its top level. By then its task is defined."""


@dataclass(frozen=True)
class TaskSource:
    label: str
    file: Path
    module: str
    # The function's name in that module, or the pickled callable. This process made the pickle.
    name: str | None
    pickled: bytes
    search_path: tuple[str, ...]

    @classmethod
    def from_text(cls, text: str) -> "TaskSource":
        """`train.py:task` or `package.module:task`. The file is not run here."""
        place, colon, name = text.rpartition(":")
        if not colon or not name.isidentifier():
            raise ConfigError(
                f"{text!r} names no function. Write FILE:FUNCTION, as in train.py:task."
            )
        file, here = Path(place).expanduser().absolute(), str(Path.cwd())
        if file.is_file():
            return cls(text, file, "__main__", name, b"", (str(file.parent), here, *sys.path))
        as_module = Path(here, *place.split(".")).with_suffix(".py") if place.strip(".") else file
        if place.endswith(".py") or not as_module.is_file():
            raise ConfigError(
                f"{place!r} does not exist. Give the path of the file with your task."
            )
        return cls(text, as_module, place, name, b"", (here, *sys.path))

    @classmethod
    def from_function(cls, task: Any) -> "TaskSource":
        if not callable(task):
            raise ConfigTypeError(f"task must be a function, {_SIGNATURE}, got {task!r:.80}.")
        _require_three_arguments(task)
        inner = task
        while isinstance(inner, functools.partial):
            inner = inner.func
        name = getattr(inner, "__qualname__", type(inner).__qualname__)
        file = getattr(sys.modules.get(inner.__module__), "__file__", None)
        try:
            pickled = pickle.dumps(task)
            problem = None if file and Path(file).is_file() else "it is not defined in a file"
        except Exception as error:
            problem = summarize(error)
        if problem or not file:
            raise ConfigError(
                f"Each run has a process of its own, which cannot import {name} ({problem}). "
                "Define the task with def at the top level of a .py file, and import it. In a "
                "notebook, %%writefile makes such a file; functools.partial passes arguments."
            )
        label = f"{Path(file).name}:{name}"
        return cls(label, Path(file).absolute(), inner.__module__, None, pickled, tuple(sys.path))

    @property
    def identity(self) -> str:
        return hashlib.sha256(f"{self.file}:{self.name}".encode() + self.pickled).hexdigest()[:16]

    def load(self) -> Task:
        """In a run's own process."""
        global is_importing
        sys.path[:] = self.search_path
        sys.argv, is_importing = [str(self.file)], True
        try:
            module = self._import()
        finally:
            is_importing = False
        task: Any
        if self.name is None:
            task = pickle.loads(self.pickled)
        elif callable(getattr(module, self.name, None)):
            task = getattr(module, self.name)
        else:
            functions = [n for n, v in vars(module).items() if inspect.isfunction(v)]
            raise ConfigError(
                f"{self.file.name} has no function {self.name!r}. {suggest(self.name, functions)}"
            )
        _require_three_arguments(task)
        return cast(Task, task)

    def _import(self) -> Any:
        if "." in self.module:
            return importlib.import_module(self.module)
        # Under another name, a script's `if __name__ == "__main__"` block stays out.
        name = self.file.stem if self.module == "__main__" else self.module
        if self.module == "__main__" and (name in sys.modules or not name.isidentifier()):
            name = "__sooner_task__"
        spec = importlib.util.spec_from_file_location(name, self.file)
        if spec is None or spec.loader is None:
            raise ConfigError(f"{str(self.file)!r} is no Python file. Give a .py file.")
        module = sys.modules[name] = sys.modules[self.module] = importlib.util.module_from_spec(
            spec
        )
        try:
            spec.loader.exec_module(module)
        except ReachedCompare:
            return module
        return module


def _require_three_arguments(task: Any) -> None:
    try:
        inspect.signature(task).bind(None, 0, 0)
    except TypeError:
        raise ConfigTypeError(
            f"The task takes {inspect.signature(task)}. It must be {_SIGNATURE}."
        ) from None


def digest_of(path: str | Path) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    except OSError:
        return "missing"


def sources_beside(file: Path) -> dict[str, str]:
    """The digests of the task's file, and of the imported files in and under its folder."""
    own = {file, *imported_files(file.parent)}
    return {str(path): digest_of(path) for path in sorted(own)}
