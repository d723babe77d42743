"""Holds the rounding of each update against the loop's real loss."""

from collections.abc import Mapping

from sooner.profile.output_gradients import OutputGradients, Sensitivity

# For a squared error, this is where rounding adds about 4% to the loss.
_MOST_DISTURBANCE = 0.25
# A loss that can be negative passes through zero, so it is also held against its recent size.
_MEMORY = 0.9
# A GPU sends its numbers once in so many updates, and they are read as much later.
_UPDATES_A_SENDING = 16


class Guard:
    """The disturbance is how far errors in the outputs could move the loss, as a share of it.

    It grows as a regression nears its floor, and stays put as a classifier's loss falls.
    """

    def __init__(self, distances: Mapping[int, float], *, is_on_host: bool) -> None:
        # By each output's place: its mean distance from the float32 one, at the last replay.
        self.distances = dict(distances)
        self.gradients, self._is_on_host = OutputGradients(), is_on_host
        self.usual_loss = 0.0
        self._updates = 0
        self._shape: int | None = None

    def fault_in(self, update: Sensitivity) -> str | None:
        moved = sum(norm * self.distances.get(place, 0.0) for place, norm in update.norms.items())
        self.usual_loss = _MEMORY * (self.usual_loss or update.loss) + (1 - _MEMORY) * update.loss
        share = moved / loss if (loss := max(update.loss, self.usual_loss)) else 0.0
        is_fine = share <= _MOST_DISTURBANCE
        return None if is_fine else f"its rounding could move the loss by {share:.0%}"

    def end_update(self) -> str | None:
        """Why the precision is too low. It waits for a GPU only if the update has a new shape."""
        self._updates, shape = self._updates + 1, self.gradients.end_update()
        is_new, self._shape = self._shape not in (None, shape), shape
        if self._is_on_host or is_new:
            updates = self.gradients.take()
        else:
            updates = [] if self._updates % _UPDATES_A_SENDING else self.gradients.exchange()
        return next(filter(None, map(self.fault_in, updates)), None) if updates else None
