"""One added line makes a PyTorch training loop reach the same quality sooner."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sooner._boost import boost, remove
    from sooner.comparing.api import compare
    from sooner.comparing.comparison import Comparison
    from sooner.methods.lars import LARS
    from sooner.run import Run

__all__ = ["LARS", "Comparison", "Run", "boost", "compare", "remove"]

# Loaded on first use, so that importing the package costs next to nothing.
_HOMES = {
    "boost": "sooner._boost",
    "remove": "sooner._boost",
    "LARS": "sooner.methods.lars",
    "Run": "sooner.run",
    "compare": "sooner.comparing.api",
    "Comparison": "sooner.comparing.comparison",
}
_SUBMODULES = ("compat", "errors", "ft", "functional", "integrations", "methods")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"sooner.{name}")
    raise AttributeError(f"module 'sooner' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext sooner` does in a notebook what `sooner run` does for a script."""
    importlib.import_module("sooner.cli.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("sooner.cli.notebook").unload()


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
