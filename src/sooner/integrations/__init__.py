"""Callbacks for Hugging Face's Trainer and for Lightning. Each framework is imported on use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sooner.integrations.huggingface import HuggingFaceCallback
    from sooner.integrations.lightning import LightningCallback

__all__ = ["HuggingFaceCallback", "LightningCallback"]

# Each callback's module, which is also its extra, and the package that it needs.
_HOMES = {
    "HuggingFaceCallback": ("huggingface", "transformers"),
    "LightningCallback": ("lightning", "lightning"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sooner.integrations' has no attribute {name!r}")
    extra, package = _HOMES[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{extra}"), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f'{name} needs {package}. Run: pip install "sooner[{extra}]"', name=package
        ) from None
