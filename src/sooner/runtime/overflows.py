"""Counts, on the device, the steps that a fused optimizer has skipped for a `GradScaler`."""

from torch import Tensor


class Overflows:
    """Only reading waits for the device.

    The runtime's own count of updates includes these steps, so that a rank that reads it alone
    stays in step with the others.
    """

    def __init__(self) -> None:
        self.last: Tensor | None = None
        self._count: Tensor | int = 0

    def note(self, found_inf: Tensor) -> None:
        self.last = found_inf != 0
        self._count = self.last + self._count

    @property
    def count(self) -> int:
        self._count = int(self._count)
        return self._count
