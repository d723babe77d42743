"""The workers that a config asks for. They are torch's own, as with `num_workers`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sooner._torch_private import LoaderIterator, unwatched_iterator
from sooner.profile.pytree import map_tensors


def torchs_workers(
    loader: DataLoader[Any], iterator: LoaderIterator, count: int
) -> Callable[[], Any]:
    """Returns what gives the rest of the iterator's batches, one at each call."""
    sampling: dict[str, Any] = {"batch_sampler": _Rest(iterator)}
    if not iterator.is_batched:
        sampling = {"sampler": _Rest(iterator), "batch_size": None}
    twin = DataLoader(
        iterator.dataset,
        num_workers=count,
        collate_fn=iterator.collate,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        # Any other way to start them would run a script without a main guard again.
        multiprocessing_context="fork",
        generator=torch.Generator(torch.get_default_device()).manual_seed(iterator.seed),
        **sampling,
    )
    batches = functools.cache(lambda: unwatched_iterator(twin))
    return lambda: map_tensors(_unshared, next(batches()))


class _Rest:
    def __init__(self, iterator: LoaderIterator) -> None:
        self._indices = iterator.indices

    def __iter__(self) -> Iterator[Any]:
        return self._indices


def _unshared(tensor: Tensor) -> Tensor:
    """A tensor in shared memory holds a descriptor for as long as the loop keeps it."""
    is_shared = tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared()
    return tensor.clone() if is_shared else tensor
