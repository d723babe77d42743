"""What a job's steps are made of, and how any number of workers shares one.

The workers that start a job define its global batch: each one's sampler gives `micro_batches`
batches a step. Later workers, however many, compute those same batches between them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from sooner.errors import ConfigError

DISTRIBUTED, RANDOM, SEQUENTIAL, STREAM = (
    "DistributedSampler",
    "RandomSampler",
    "SequentialSampler",
    "stream",
)
_REBUILDABLE = (DISTRIBUTED, RANDOM, SEQUENTIAL)


class DataPlan(TypedDict):
    micro_batches: int
    # For each worker that started the job: its loader, as `describe` gives it, and its seed.
    loaders: list[dict[str, Any]]
    seeds: list[int]
    # The batch size and the micro-batches that the script asked for at the last resume.
    asked: tuple[int | None, int]


class Piece(NamedTuple):
    """Part `number` of `out_of` equal parts of one of a step's batches."""

    batch: int
    number: int
    out_of: int

    def of(self, indices: Any) -> Any:
        if self.out_of == 1:
            return indices
        start, stop = (len(indices) * n // self.out_of for n in (self.number, self.number + 1))
        return indices[start:stop]


def describe(loader: DataLoader[Any], world_size: int) -> dict[str, Any]:
    """All that decides which samples a batch holds, under the names that errors use."""
    facts: dict[str, Any] = {"batch size": loader.batch_size, "drop_last": loader.drop_last}
    if isinstance(loader.dataset, IterableDataset):
        return {**facts, "sampler": STREAM, "num_workers": loader.num_workers}
    dataset: Any = loader.dataset
    sampler: Any = loader.batch_sampler or loader.sampler
    facts["dataset length"] = length = len(dataset) if hasattr(dataset, "__len__") else None
    if type(sampler) is BatchSampler:
        facts |= {"batch size": sampler.batch_size, "drop_last": sampler.drop_last}
        sampler = sampler.sampler
    kind = type(sampler)
    is_batched = facts["batch size"] is not None
    is_shared = kind is DistributedSampler and sampler.num_replicas == world_size
    if is_batched and is_shared and len(sampler.dataset) == length:
        own = {"sampler seed": sampler.seed, "sampler drop_last": sampler.drop_last}
        return {**facts, "sampler": DISTRIBUTED, "shuffle": sampler.shuffle, **own}
    is_plain = kind in (RandomSampler, SequentialSampler) and len(sampler) == length
    if is_batched and is_plain and not getattr(sampler, "replacement", False):
        facts["own generator"] = getattr(sampler, "generator", None) is not None
        return {**facts, "sampler": kind.__name__, "shuffle": kind is RandomSampler}
    # A batch sampler's length may change from epoch to epoch.
    is_sized = is_batched and hasattr(sampler, "__len__")
    return {
        **facts,
        "sampler": f"{kind.__name__} (custom)",
        "sampler length": len(sampler) if is_sized else None,
    }


def rebuilt_sampler(facts: Mapping[str, Any], rank: int, size: int) -> BatchSampler | None:
    """The batch sampler that `rank` of `size` workers had, if `facts` say all about it."""
    if facts["sampler"] not in _REBUILDABLE:
        return None
    samples: Any = range(facts["dataset length"])
    generator = torch.Generator(torch.get_default_device()) if facts.get("own generator") else None
    sampler: Any = RandomSampler(samples, generator=generator) if facts["shuffle"] else samples
    if facts["sampler"] == DISTRIBUTED:
        options = (facts["shuffle"], facts["sampler seed"], facts["sampler drop_last"])
        sampler = DistributedSampler(samples, size, rank, *options)
    return BatchSampler(sampler, facts["batch size"], facts["drop_last"])


def why_not_resizable(plan: DataPlan) -> str | None:
    """Why other workers could not make the batches of those that started the job."""
    first, *others = plan["loaders"]
    if first["sampler"] == STREAM:
        return "each worker has its own place in a stream"
    if first["batch size"] is None:
        return "the loader has no batch_size, so its batches cannot be shared out"
    if others and (first["sampler"] != DISTRIBUTED or any(facts != first for facts in others)):
        return "the workers do not share one dataset through torch's DistributedSampler"
    return None


def fitted(
    plan: DataPlan, facts: Mapping[str, Any], micro_batches: int, rank: int, size: int
) -> DataPlan:
    """The saved `plan`, for a script with this loader. Raises if samples would be missed."""
    first_size = len(plan["loaders"])
    if size != first_size and (reason := why_not_resizable(plan)):
        raise ConfigError(
            f"The job was saved with a world size of {first_size} and cannot go on with {size}, "
            f"because {reason}. Launch {first_size} workers, or choose another dir."
        )
    saved = plan["loaders"][rank if size == first_size else 0]
    names = [name for name in saved if name in facts and saved[name] != facts[name]]
    # One worker and several go through the data with different samplers. Otherwise, several
    # workers without a DistributedSampler may each hold data of their own.
    kinds = {saved["sampler"], facts["sampler"]}
    if DISTRIBUTED in kinds and kinds <= set(_REBUILDABLE) and 1 in (size, first_size):
        names = [name for name in names if name != "sampler" or size == first_size]
    asked = (facts["batch size"], micro_batches)
    if size == first_size and "batch size" not in names and asked != tuple(plan["asked"]):
        plan = {**plan, "micro_batches": micro_batches}
    elif asked[0] and saved["batch size"] and not why_not_resizable(plan):
        total, pieces = global_batch(plan), size * micro_batches
        is_unedited = asked in (tuple(plan["asked"]), (saved["batch size"], plan["micro_batches"]))
        if is_unedited or abs(asked[0] * pieces - total) < pieces:
            names = [name for name in names if name != "batch size"]
        elif "batch size" not in names:
            saved = {**saved, "micro_batches": plan["micro_batches"]}
            facts, names = {**facts, "micro_batches": micro_batches}, [*names, "micro_batches"]
    if names:
        changes = ", and ".join(f"{name} was {saved[name]} but is {facts[name]}" for name in names)
        raise ConfigError(
            f"The job cannot go on where it was saved: {changes}. Build the loader as it was, or "
            "choose another dir."
        )
    return {**plan, "asked": asked}


def global_batch(plan: DataPlan) -> int:
    return sum(facts["batch size"] or 0 for facts in plan["loaders"]) * plan["micro_batches"]


def share(
    batches: int, rank: int, size: int, *, batch_size: int, largest: int, is_even: bool
) -> list[Piece]:
    """The pieces of a step's `batches` that `rank` computes, of at most `largest` samples each.

    Batches stay whole where they can. With `is_even`, all ranks get the same number of pieces.
    """
    if is_even or batches >= size:
        cuts = size // math.gcd(batches, size) if is_even else 1
        start, stop = (batches * cuts * r // size for r in (rank, rank + 1))
        pieces = [Piece(*divmod(index, cuts), cuts) for index in range(start, stop)]
    else:
        batch = rank * batches // size
        mates = [r for r in range(size) if r * batches // size == batch]
        pieces = [Piece(batch, mates.index(rank), len(mates))]
    finer = math.ceil(batch_size / pieces[0].out_of / largest)
    return [
        Piece(batch, number * finer + index, count * finer)
        for batch, number, count in pieces
        for index in range(finer)
    ]
