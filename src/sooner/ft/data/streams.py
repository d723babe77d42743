"""A step's batches from an `IterableDataset`, resumed through torchdata's state protocol."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from sooner.errors import ConfigError, warn
from sooner.ft.checkpoints.packing import pack, unpack
from sooner.ft.data.indexed import NO_BATCH, Position, Taken
from sooner.ft.data.loader_workers import mix, set_epoch, worker_options
from sooner.profile.randomness import seeded

_END = object()


def _is_stateful(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _has_shuffle_buffer(item: Any) -> bool:
    """Hugging Face's streams are a tree of iterables, and their state does not name this one."""
    if isinstance(item, list):
        return any(map(_has_shuffle_buffer, item))
    kinds = type(item).__mro__
    if not any(kind.__module__ == "datasets.iterable_dataset" for kind in kinds):
        return False
    parts = (part for name, part in vars(item).items() if "ex_iterable" in name)
    return "BufferShuffled" in kinds[0].__name__ or any(map(_has_shuffle_buffer, parts))


def _why_not_seekable(dataset: Any) -> str | None:
    if _is_stateful(dataset):
        if _has_shuffle_buffer(dataset):
            return "leaves its shuffle buffer out of its state"
        return None
    if inspect.isgeneratorfunction(type(dataset).__iter__) or not _is_stateful(iter(dataset)):
        return "has no state_dict and load_state_dict"
    return None


class Stream:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, reason = loader, _why_not_seekable(loader.dataset)
        self._can_seek = reason is None
        # The loader's state before the very first batch, for a replay of the first step.
        self._first_state: Any = None
        if reason:
            warn(
                f"the stream {type(loader.dataset).__name__} {reason}. Every resume and "
                "recovery reads its epoch again up to the last step, which can take as long as "
                "loading those batches did."
            )

    def steps(self, start: Position, seed: int, per_step: int) -> Iterator[Taken]:
        loader = self._new_loader()
        batches = self._cycle(loader, start, seed)
        while True:
            taken = list(itertools.islice(batches, per_step))
            state = pack(loader.state_dict()) if self._can_seek else None
            epoch, count = taken[-1][1]
            yield [batch for batch, _ in taken], [1.0] * per_step, (epoch, count, state)

    def _new_loader(self) -> Any:
        # It is slow to import, and only streams need it.
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader, kind = self._loader, StatefulDataLoader if self._can_seek else DataLoader
        return kind(
            loader.dataset,
            loader.batch_size,
            collate_fn=loader.collate_fn,
            drop_last=loader.drop_last,
            generator=torch.Generator(torch.get_default_device()),
            **worker_options(loader, is_wrapped=False),
        )

    def _cycle(self, loader: Any, start: Position, seed: int) -> Iterator[tuple[Any, Any]]:
        first_epoch, taken, state = start
        state = self._first_state if state is None else state
        for epoch in itertools.count(first_epoch):
            set_epoch(loader.dataset, epoch)
            loader.generator.manual_seed(mix(seed, epoch))
            skipped = 0
            if epoch == first_epoch and state is not None:
                loader.load_state_dict(unpack(state))
                skipped = taken
            with seeded(None, mix(seed, epoch)):
                batches = iter(loader)
            if self._can_seek and state is None and epoch == 0:
                self._first_state = pack(loader.state_dict())
            for count in itertools.count(skipped + 1):
                with seeded(None, mix(seed, epoch, count)):
                    batch = next(batches, _END)
                if batch is _END:
                    self._require_enough(count - 1, taken if epoch == first_epoch else 0)
                    break
                if (epoch, count) > (first_epoch, taken):
                    yield batch, (epoch, count)

    def _require_enough(self, count: int, taken: int) -> None:
        if count < taken:
            raise ConfigError(
                f"The stream ends after {count} batches, but the job had taken {taken} from it. "
                "Give it the stream that it had, or choose another dir."
            )
        if not count:
            raise ConfigError(f"{NO_BATCH} A stream must start again once it has ended.")
