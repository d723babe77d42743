"""Lists everything that a batch is computed from, for the classes in `known`.

With equal inputs, a batch that a worker made earlier is the one that the loop would make now.
"""

import bisect
import enum
import os
from collections.abc import Iterable
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from sooner.data import known

_SCALARS = (type(None), bool, int, float, str, bytes, type, torch.dtype)


class UnknownPartError(Exception):
    """Some part of the loader may keep state. The message says which."""


def _unknown(value: Any) -> UnknownPartError:
    name = getattr(value, "__name__", type(value).__name__)
    return UnknownPartError(f"{name} is not known to keep no state")


def check_sampler(sampler: Any) -> None:
    """A worker runs a copy of it, which must have no effect outside that process."""
    if known.name_of(type(sampler)) not in known.SAMPLERS:
        raise _unknown(sampler)
    for name in ("sampler", "batch_sampler"):
        if (inner := getattr(sampler, name, None)) is not None:
            check_sampler(inner)


class Inputs:
    """Without `indices`, only what all batches have in common."""

    def __init__(self, dataset: Any, collate: Any, indices: Iterable[Any] = ()) -> None:
        if torch.get_default_device().type != "cpu":
            raise UnknownPartError("a worker cannot use torch's default device")
        self.facts: list[str | bytes] = []
        self.is_random = self._has_tensors = False
        self._add([torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), collate])
        self._add_dataset(dataset, list(indices))

    def _add_dataset(self, dataset: Any, indices: list[Any]) -> None:
        name = known.name_of(type(dataset))
        self.facts.append(name)
        if type(dataset) is Subset:
            self._add_dataset(dataset.dataset, [dataset.indices[index] for index in indices])
        elif type(dataset) is ConcatDataset:
            self._add_parts(dataset, [int(index) % len(dataset) for index in indices])
        elif name == known.TABLE:
            self._add_table(dataset, indices)
        elif name in known.FOLDERS:
            self._add_transforms(dataset)
            self._add(dataset.loader)
            for path, label in (dataset.samples[index] for index in indices):
                file = os.stat(path)
                self.facts.append(f"{path} {file.st_ino} {file.st_size} {file.st_ctime_ns}")
                self._add(label)
        elif name in known.ARRAYS:
            self._add_transforms(dataset)
            columns = dataset.data, getattr(dataset, known.ARRAYS[name])
            for column in columns:
                if not isinstance(column, list | np.ndarray | torch.Tensor):
                    raise _unknown(column)
                self._add([column[index] for index in indices])
        else:
            raise _unknown(dataset)

    def _add_parts(self, dataset: ConcatDataset[Any], indices: list[int]) -> None:
        ends = dataset.cumulative_sizes
        places = [bisect.bisect_right(ends, index) for index in indices]
        self._add(places)
        for place, (part, start) in enumerate(zip(dataset.datasets, [0, *ends], strict=False)):
            own = [index - start for index, at in zip(indices, places, strict=True) if at == place]
            self._add_dataset(part, own)

    def _add_table(self, dataset: Any, indices: list[Any]) -> None:
        features, form = repr(dataset.info.features), dataset.format
        if form["type"] not in (None, "torch", "numpy") or "device" in form["format_kwargs"]:
            raise UnknownPartError("its table has a transform or a format of its own")
        if "decode=" in features:
            raise UnknownPartError("its table refers to media files, which may change")
        # An Arrow table is immutable, and the library names each by this fingerprint.
        self._add([vars(dataset)["_fingerprint"], features, form, indices])

    def _add_transforms(self, dataset: Any) -> None:
        self._has_tensors = False
        self._add([dataset.transform, dataset.target_transform])

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _SCALARS or isinstance(value, enum.Enum | np.generic | PurePath):
            self.facts.append(repr(value))
        elif kind in (list, tuple, set) or isinstance(value, dict):
            self.facts.append(f"{kind.__name__} of {len(value)}")
            for item in value.items() if isinstance(value, dict) else value:
                self._add(item)
        elif kind is torch.Tensor and value.is_cpu and not value.requires_grad:
            self.facts.append("tensor")
            self._add(value.numpy())
        elif kind is np.ndarray and not value.dtype.hasobject:
            self.facts += [f"{value.dtype.str} {value.shape}", value.tobytes()]
        else:
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        name = known.name_of(value if isinstance(value, FunctionType) else type(value))
        self.facts.append(name)
        if name in known.FUNCTIONS and not hasattr(value, "__wrapped__"):
            return
        if name.startswith("transformers.") and hasattr(value, "all_special_ids"):
            self._add([len(value), *(getattr(value, key) for key in known.TOKENIZER_SETTINGS)])
        elif name in known.ONLY_ON_IMAGES and self._has_tensors:
            raise UnknownPartError(f"{type(value).__name__} rounds a tensor otherwise in a worker")
        elif name in known.CALLABLES:
            self.is_random |= name in known.RANDOM
            self._has_tensors |= name in known.TO_TENSOR
            # A module has a dozen empty tables of hooks.
            self._add({k: v for k, v in vars(value).items() if not isinstance(v, dict) or v})
        else:
            raise _unknown(value)
