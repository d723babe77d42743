"""Knows which modules carry hooks of the user's, and notices new ones."""

from collections import Counter
from typing import Any

from torch import nn

from sooner._torch_private import global_hook_tables, hook_tables


class HookWatch:
    """A module whose hooks have come twice counts as hooked for good, so the news ends."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._arrivals: Counter[nn.Module] = Counter()
        self.hooked: set[nn.Module] = set()
        # Those that were empty at the last look.
        self.tables: list[Any] = []

    def look(self) -> None:
        modules, is_global = list(self._model.modules()), any(global_hook_tables())
        present = {module for module in modules if is_global or hooks_of(module)}
        self._arrivals.update(present - self.hooked)
        self.hooked = present | {module for module, count in self._arrivals.items() if count > 1}
        watched = [
            t for module in modules if module not in self.hooked for t in hook_tables(module)
        ]
        everywhere = global_hook_tables() if watched else ()
        self.tables = [table for table in (*watched, *everywhere) if not table]


def hooks_of(module: nn.Module) -> list[Any]:
    """Its forward and backward hooks, without sooner's."""
    hooks = (hook for table in hook_tables(module) for hook in table.values())
    return [h for h in hooks if not (getattr(h, "__module__", None) or "").startswith("sooner.")]


def only_asks_for_gradient(hook: Any) -> bool:
    """True for the hook of `enable_input_require_grads`, and for copies of it."""
    code = getattr(hook, "__code__", None)
    return code is not None and code.co_names == ("requires_grad_",) and not code.co_freevars
