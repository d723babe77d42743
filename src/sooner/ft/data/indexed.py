"""A step's batches from a map-style dataset, random augmentation included.

Each batch is fetched under a seed of its own. A loader's saved position would not do: it leaves out
the generators of its workers.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset

from sooner.errors import ConfigError
from sooner.ft.data.data_plan import DataPlan, Piece, describe, rebuilt_sampler
from sooner.ft.data.loader_workers import mix, set_epoch, worker_options
from sooner.profile.randomness import seeded

# The epoch, the number of batches that have been taken from it, and a stream's own state.
Position = tuple[int, int, Any]
# A rank's batches of one step, the fraction of a whole batch that each is, and the position after.
Taken = tuple[list[Any], list[float], Position]

NO_BATCH = "The loader gives no batch. Lower its batch_size, or unset drop_last."
_BATCHES_PER_DRAW = 256
# Comes before the sampler starts on another epoch.
_EPOCH_END: Any = object()


class _Fetcher(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched, self._epoch = loader.batch_sampler is not None, -1

    def __getitem__(self, order: tuple[int, int, Any] | None) -> Any:
        if order is None:
            return None
        epoch, seed, indices = order
        if epoch != self._epoch:
            self._epoch = epoch
            set_epoch(self.dataset, epoch)
        with seeded(None, seed):
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            fetch_many = getattr(self.dataset, "__getitems__", None)
            return self._collate(
                fetch_many(indices) if fetch_many else [self.dataset[i] for i in indices]
            )


def _unchanged(batch: Any) -> Any:
    return batch


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The one that gives a batch's indices comes first."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = (outer, getattr(outer, "sampler", None), loader.sampler)
    return list({id(sampler): sampler for sampler in inner}.values())


def indexed_steps(
    loader: DataLoader[Any],
    plan: DataPlan,
    pieces: list[Piece],
    start: Position,
    *,
    may_be_empty: bool,
) -> Iterator[Taken]:
    """A short last batch may have fewer samples than pieces. Unless `may_be_empty`, one repeats."""
    ordered: deque[tuple[float, Position]] = deque()
    orders = _orders(loader, plan, pieces, start, ordered, may_be_empty)
    if loader.persistent_workers or not loader.num_workers:
        orders = (order for order in orders if order is not _EPOCH_END)
    rank = pieces[0].batch // plan["micro_batches"]

    def fetch() -> Iterator[Any]:
        """Workers that are not persistent start anew each epoch, and see the loop's changes."""
        for first in (order for order in orders if order is not _EPOCH_END):
            rest = itertools.takewhile(lambda order: order is not _EPOCH_END, orders)
            epoch = ordered[0][1][0]
            yield from DataLoader(
                _Fetcher(loader),
                batch_size=None,
                sampler=itertools.chain([first], rest),
                collate_fn=_unchanged,
                generator=torch.Generator(torch.get_default_device()).manual_seed(
                    mix(plan["seeds"][rank], rank, epoch)
                ),
                **worker_options(loader, is_wrapped=True),
            )

    fetched = fetch()
    while True:
        taken = [(next(fetched), *ordered.popleft()) for _ in pieces]
        kept = [(batch, fraction) for batch, fraction, _ in taken if fraction]
        yield [batch for batch, _ in kept], [fraction for _, fraction in kept], taken[-1][2]


def _orders(
    loader: DataLoader[Any],
    plan: DataPlan,
    pieces: list[Piece],
    start: Position,
    ordered: deque[tuple[float, Position]],
    may_be_empty: bool,
) -> Iterator[tuple[int, int, Any] | None]:
    per_step = plan["micro_batches"]
    ranks = {piece.batch // per_step for piece in pieces}
    sources = {rank: _cycle(loader, plan, rank, start) for rank in ranks}
    while True:
        drawn: dict[int, list[tuple[int, int, Any]]] = {rank: [] for rank in ranks}
        for rank, batches in drawn.items():
            while len(batches) < per_step:
                if (batch := next(sources[rank])) is _EPOCH_END:
                    yield _EPOCH_END
                else:
                    batches.append(batch)
        for piece in pieces:
            rank, index = divmod(piece.batch, per_step)
            epoch, count, indices = drawn[rank][index]
            own, seed, fraction = (
                piece.of(indices),
                mix(plan["seeds"][rank], rank, epoch, count),
                1.0,
            )
            if piece.out_of > 1:
                own = own if len(own) or may_be_empty else indices[:1]
                seed, fraction = mix(seed, piece.number), len(own) / len(indices)
            ordered.append((fraction, (*drawn[rank][-1][:2], None)))
            yield (epoch, seed, own) if fraction else None


def _cycle(
    loader: DataLoader[Any], plan: DataPlan, rank: int, start: Position
) -> Iterator[tuple[int, int, Any]]:
    """The batches of the job's first worker `rank`: each one's epoch, number and indices."""
    facts, samplers = plan["loaders"][rank], samplers_of(loader)
    # The user's own sampler stands for one worker, at one world size.
    if facts != describe(loader, world_size=0):
        twin = rebuilt_sampler(facts, rank, len(plan["seeds"]))
        if twin is None and type(samplers[0]) is BatchSampler:
            twin = BatchSampler(samplers[0].sampler, facts["batch size"], facts["drop_last"])
        samplers = samplers if twin is None else [twin, twin.sampler, *samplers]
    for epoch in itertools.count(start[0]):
        count = 0
        for count, indices in enumerate(_epoch(samplers, plan["seeds"][rank], epoch), 1):
            if (epoch, count) > start[:2]:
                yield epoch, count, indices
        if not count:
            raise ConfigError(NO_BATCH)
        yield _EPOCH_END


def _epoch(samplers: list[Any], seed: int, epoch: int) -> Iterator[Any]:
    for sampler in samplers:
        set_epoch(sampler, epoch)
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            generator.manual_seed(mix(seed, epoch))
    batches = None
    for draw in itertools.count():
        with seeded(None, mix(seed, epoch, draw)):
            batches = batches or iter(samplers[0])
            drawn = list(itertools.islice(batches, _BATCHES_PER_DRAW))
        if not drawn:
            return
        yield from drawn
