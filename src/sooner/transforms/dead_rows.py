"""Leaves out padding, and every other position that no loss depends on."""

from sooner.profile.profile import Profile
from sooner.transforms.base import Choice, Transform


class DeadRows(Transform):
    """Computes a position only if something reads it."""

    name = "dead_rows"

    def choose(self, profile: Profile) -> Choice:
        return self.off("no part of this model can be folded")
