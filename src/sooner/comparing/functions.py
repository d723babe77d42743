"""A comparison's runs of a task that is a function."""

from typing import Any

from sooner.comparing.measuring import measure
from sooner.comparing.processes import Processes
from sooner.comparing.recipes import Recipe
from sooner.comparing.tasks import TaskSource


class Function:
    def __init__(self, source: TaskSource) -> None:
        self.label, self.identity, self.files = source.label, source.identity, [source.file]
        self.processes = Processes(source)

    def measure(
        self, recipe: Recipe, steps: int, seed: int, timeout: float | None
    ) -> dict[str, Any]:
        return self.processes.call(measure, recipe, steps, seed, timeout=timeout)

    def remembers(self, recipe: Recipe, steps: int) -> bool:
        return False
