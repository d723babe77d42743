"""Cycles a `DataLoader` so that any step's batches can be made again, by any number of workers."""

import atexit
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from sooner.errors import ConfigError, ConfigTypeError, warn
from sooner.ft.data import data_plan
from sooner.ft.data.data_plan import STREAM, DataPlan, Piece
from sooner.ft.data.indexed import Position, Taken, indexed_steps, samplers_of
from sooner.ft.data.loader_workers import mix
from sooner.ft.data.streams import Stream


class Batches:
    def __init__(
        self, loader: DataLoader[Any], rank: int, size: int, micro_batches: int, *, is_even: bool
    ) -> None:
        """With `is_even`, a pass holds collectives, so all ranks must make as many passes."""
        if not isinstance(loader, DataLoader):
            raise ConfigTypeError(
                f"Job takes a DataLoader, got {type(loader).__name__}. Wrap it in one."
            )
        self._loader, self._micro_batches, self._is_even = loader, micro_batches, is_even
        self._rank, self._size = rank, size
        self._facts = facts = data_plan.describe(loader, size)
        self._stream = Stream(loader) if facts["sampler"] == STREAM else None
        own = (getattr(sampler, "generator", None) for sampler in samplers_of(loader))
        generators = [g for g in own if isinstance(g, torch.Generator)]
        seed = mix((generators[0] if generators else torch.default_generator).initial_seed())
        # Until the ranks have met, it knows this one alone.
        self.plan: DataPlan = {
            "micro_batches": micro_batches,
            "loaders": [facts],
            "seeds": [seed],
            "asked": (facts["batch size"], micro_batches),
        }
        # After the latest step's batches, and before them.
        self.position: Position = (0, 0, None)
        self.previous = self.position
        # What this rank's gradient is multiplied by, so that the ranks' mean is the step's.
        self.weight = 1 / micro_batches
        self._steps: Iterator[Taken] | None = None

    @property
    def can_resize(self) -> bool:
        return data_plan.why_not_resizable(self.plan) is None

    def fit(self, plan: DataPlan) -> DataPlan:
        return data_plan.fitted(plan, self._facts, self._micro_batches, self._rank, self._size)

    def plan_of_format_1(self, step: int, positions: list[tuple[int, int, int]]) -> DataPlan:
        """That format holds each rank's seed and position, and nothing about its loader."""
        size, facts, (_, epoch, count) = len(positions), self._facts, positions[0]
        if size != self._size and (size == 1 or facts["sampler"] != data_plan.DISTRIBUTED):
            raise ConfigError(
                f"The checkpoint is from a world size of {size} and in format 1, which does not "
                f"record the sampler. Resume once with {size}, to save it in today's format."
            )
        sampler = data_plan.rebuilt_sampler(facts, 0, size)
        taken = step * self._micro_batches
        if self._stream or (sampler and count and epoch * len(sampler) + count != taken):
            raise ConfigError(
                f"The checkpoint is at batch {count} of epoch {epoch} after {step} steps, which "
                "does not fit this dataset length, batch size and micro_batches. Build the loader "
                "as it was, or choose another dir."
            )
        if size != self._size:
            warn(
                "the checkpoint is in format 1, which does not record the loader. The job assumes "
                f"that each of its {size} workers had this one, with batches of "
                f"{facts['batch size']}."
            )
        return {**self.plan, "loaders": [facts] * size, "seeds": [seed for seed, _, _ in positions]}

    def follow(self, plan: DataPlan, rank: int, size: int) -> None:
        if (plan, rank, size) != (self.plan, self._rank, self._size):
            self.close()
        self.plan, self._rank, self._size = plan, rank, size

    def pieces(self, rank: int) -> list[Piece]:
        first, is_cut = self.plan["loaders"][0], self.can_resize
        return data_plan.share(
            len(self.plan["loaders"]) * self.plan["micro_batches"],
            rank,
            self._size,
            batch_size=first["batch size"] if is_cut else 1,
            largest=self._facts["batch size"] if is_cut else 1,
            is_even=self._is_even,
        )

    def describe_shares(self) -> str:
        """How the workers share a step, if they are not those that started the job."""
        shares = [self.pieces(rank) for rank in range(self._size)]
        counts = " or ".join(map(str, sorted({len(pieces) for pieces in shares})))
        size = self.plan["loaders"][0]["batch size"]
        lengths = {len(piece.of(range(size))) for pieces in shares for piece in pieces}
        text = (
            f"the global batch is still {data_plan.global_batch(self.plan)}, and each step.batches "
            f"holds {counts} of {' or '.join(map(str, sorted(lengths)))} samples"
        )
        if len(lengths) > 1 and (self._is_even or any(len(pieces) > 1 for pieces in shares)):
            text += ". It does not divide evenly, so a smaller batch's samples weigh a little more"
        return text

    def seek(self, position: Position) -> None:
        if tuple(position[:2]) != self.position[:2]:
            self.close()
            self.position = (position[0], position[1], position[2])

    def close(self) -> None:
        """Ends the workers. The next batch starts new ones."""
        self._steps = None
        atexit.unregister(self.close)

    def take(self) -> list[Any]:
        """This rank's part of the next step."""
        if self._steps is None:
            self._steps = self._open()
            if self._loader.num_workers:
                # Python would otherwise send them SIGTERM at its exit, and wait for ever.
                atexit.register(self.close)
        self.previous = self.position
        try:
            batches, fractions, self.position = next(self._steps)
        except BaseException:
            self.close()
            raise
        whole_batches = len(self.plan["loaders"]) * self.plan["micro_batches"]
        if self._is_even:
            self.weight = 1 / len(batches)
        elif batches:
            self.weight = statistics.fmean(fractions) * self._size / whole_batches
        return batches

    def _open(self) -> Iterator[Taken]:
        plan, rank = self.plan, self._rank
        if self._stream is not None:
            seed = mix(plan["seeds"][rank], rank)
            return self._stream.steps(self.position, seed, plan["micro_batches"])
        pieces = self.pieces(rank)
        return indexed_steps(
            self._loader, plan, pieces, self.position, may_be_empty=not self._is_even
        )
