"""Whom to believe when ranks differ. Every rank computes this from the same gathered facts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Standing:
    rank: int
    part: int
    # None for a rank without usable state: it is new, or its update raised.
    step: int | None
    checksum: int
    # Whether the checksum is still the one from after this rank's last update.
    is_unchanged: bool = True
    # Whether a failure has cut the code after this rank's last commit short.
    needs_rerun: bool = False


def trusted(replicas: Sequence[Standing]) -> list[Standing]:
    """The majority, or in a tie those whose state has not changed by itself. Perhaps nobody."""
    for candidates in (replicas, [replica for replica in replicas if replica.is_unchanged]):
        counts = Counter(replica.checksum for replica in candidates).most_common(2)
        if len(counts) == 1 or (counts and counts[0][1] > counts[1][1]):
            return [replica for replica in candidates if replica.checksum == counts[0][0]]
    return []


def common_step(standings: Sequence[Standing]) -> int | None:
    """The highest step that every part has reached."""
    reached = [
        max((s.step for s in standings if s.part == part and s.step is not None), default=None)
        for part in {standing.part for standing in standings}
    ]
    return None if None in reached else min(step for step in reached if step is not None)
