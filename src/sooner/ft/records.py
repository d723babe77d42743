"""What every rank tells all others before an update."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sooner.distributed.collectives import Collectives

_NUMBERS = 6


@dataclass(frozen=True)
class Record:
    step: int
    is_finite: bool
    wants_stop: bool
    checksum: int
    # How often this step's gradients have not been finite before.
    nan_replays: int
    # This rank's own state after the step, which outlives it here.
    own_state: Tensor

    def exchange(
        self, collectives: Collectives | None, room: int, meanwhile: Callable[[], None]
    ) -> list["Record"]:
        """One all-gather. Every rank gives the same `room` for own states, in bytes."""
        if collectives is None:
            meanwhile()
            return [self]
        length = len(self.own_state)
        if length > room:
            raise RuntimeError(
                "The model's buffers have grown since the job began, so they cannot be shared. "
                "Keep such a cache in a plain attribute, and run a lazy model once before Job."
            )
        numbers = (
            self.step,
            self.is_finite,
            self.wants_stop,
            self.checksum,
            self.nan_replays,
            length,
        )
        padding = self.own_state.new_zeros(room - length + -room % 8)
        message = torch.cat([torch.tensor(numbers).view(torch.uint8), self.own_state, padding])
        records = []
        for row in collectives.all_gather(message.to(collectives.device), meanwhile):
            head, body = row.cpu().split([8 * _NUMBERS, len(row) - 8 * _NUMBERS])
            step, finite, stop, checksum, replays, length = head.view(torch.int64).tolist()
            records.append(Record(step, bool(finite), bool(stop), checksum, replays, body[:length]))
        return records
