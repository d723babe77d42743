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
    # The number of a signal that has come, or 0.
    stop_signal: int
    checksum: int
    # How often this step's gradients have not been finite before.
    nan_replays: int
    # This rank's own state after the step, which outlives it here.
    own_state: Tensor

    def exchange(
        self, collectives: Collectives | None, room: int, meanwhile: Callable[[], None]
    ) -> list["Record"]:
        """One all-gather. Every rank gives the same `room` for own states, in bytes.

        A state that has outgrown it, as a stream's may, costs a second one.
        """
        if collectives is None:
            meanwhile()
            return [self]
        length = len(self.own_state)
        numbers = (
            self.step,
            self.is_finite,
            self.stop_signal,
            self.checksum,
            self.nan_replays,
            length,
        )
        sent = self.own_state[:room]
        padding = sent.new_zeros(room - len(sent) + -room % 8)
        message = torch.cat([torch.tensor(numbers, device="cpu").view(torch.uint8), sent, padding])
        records, longest = [], 0
        for row in collectives.all_gather(message.to(collectives.device), meanwhile):
            head, body = row.cpu().split([8 * _NUMBERS, len(row) - 8 * _NUMBERS])
            step, finite, stop, checksum, replays, length = head.view(torch.int64).tolist()
            records.append(Record(step, bool(finite), stop, checksum, replays, body[:length]))
            longest = max(longest, length)
        return records if longest <= room else self.exchange(collectives, longest, lambda: None)
