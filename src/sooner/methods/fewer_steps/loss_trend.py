"""How far the training loss has fallen, followed without waiting for the device."""

from typing import Any

from torch import Tensor

# The running average spans about ten updates.
_WEIGHT = 0.1


class LossTrend:
    def __init__(self) -> None:
        self._first: Tensor | float | None = None
        self._recent: Tensor | float = 0.0

    def note(self, loss: Tensor | None) -> None:
        if loss is None:
            return
        if self._first is None:
            self._first = self._recent = loss.float().clone()
        self._recent = self._recent + _WEIGHT * (loss.float() - self._recent)

    def has_fallen_to(self, share: float) -> bool:
        """Whether recent losses are below this share of the first. It waits for the device."""
        return self._first is not None and float(self._recent) < share * float(self._first)

    def state_dict(self) -> dict[str, Any]:
        first = None if self._first is None else float(self._first)
        return {"first": first, "recent": float(self._recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first, self._recent = state.get("first"), state.get("recent", 0.0)
