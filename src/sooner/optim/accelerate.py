"""Looks through the wrapper that Accelerate's `prepare` puts around an optimizer."""

import sys
from typing import Any


def _is_prepared(optimizer: Any) -> bool:
    module = sys.modules.get("accelerate.optimizer")  # nothing is prepared unless it was imported
    return module is not None and isinstance(optimizer, module.AcceleratedOptimizer)


def unprepared(optimizer: Any) -> Any:
    """The wrapper steps this one once for each real update, and takes no hooks itself."""
    return unprepared(optimizer.optimizer) if _is_prepared(optimizer) else optimizer


def renew_step(optimizer: Any) -> None:
    """Under a loss scaler, the wrapper keeps putting back the `step` that it first saw."""
    if _is_prepared(optimizer) and optimizer.scaler is not None:
        step, patch = (
            optimizer.optimizer.step,
            sys.modules["accelerate.optimizer"].patch_optimizer_step,
        )
        optimizer._optimizer_original_step_method = step
        optimizer._optimizer_patched_step_method = patch(optimizer, step)
