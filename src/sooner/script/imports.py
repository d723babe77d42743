"""Waits for the script's own imports, since it may first set variables such as OMP_NUM_THREADS."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback, self._is_done = name, callback, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_done:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and (loader := spec.loader) is not None:
            earlier = loader.exec_module  # another import hook may have replaced it too

            def execute(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                earlier(module)
                self._is_done = True
                self._callback(module)

            vars(loader)["exec_module"] = execute
        return spec


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))
