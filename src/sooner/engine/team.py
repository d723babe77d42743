"""A group of workers, and the few ways in which they talk."""

import io
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
# A worker's rank in the team, and the tensor that goes to it or is filled by it.
Transfer = tuple[int, Tensor]

_subgroups: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = (
    weakref.WeakKeyDictionary()
)


def has_workers() -> bool:
    return dist.is_available() and dist.is_initialized()


def subgroup(parent: Any, global_ranks: Sequence[int]) -> Any:
    """Only the members take part in making it. It is made once, however many runs ask."""
    ranks = tuple(global_ranks)
    if list(ranks) == dist.get_process_group_ranks(parent):
        return parent
    made = _subgroups.setdefault(parent, {})
    if ranks not in made:
        backend: Any = dist.get_backend(parent)
        backend = None if backend == dist.Backend.UNDEFINED else backend
        made[ranks] = dist.new_group(list(ranks), backend=backend, use_local_synchronization=True)
    return made[ranks]


class Team:
    """Every member must make the same calls in the same order."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)

    def node(self, size: int) -> "Team":
        """The `size` consecutive workers that this one is among."""
        first = self.rank // size * size
        ranks = dist.get_process_group_ranks(self.group)[first : first + size]
        return Team(subgroup(self.group, ranks), self.device)

    def start_sum(self, tensor: Tensor) -> Any:
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        self.start_sum(tensor).wait()
        return tensor

    def transfer(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def agree(self, value: Value) -> Value:
        """Rank 0's `value`, which is made of tensors and plain Python values."""
        message = _encode(value).to(self.device)
        length = torch.tensor([len(message)], device=self.device)
        dist.broadcast(length, group=self.group, group_src=0)
        if self.rank:
            message = message.new_empty(int(length))
        dist.broadcast(message, group=self.group, group_src=0)
        return _decode(message) if self.rank else value

    def gather(self, value: Value) -> list[Value]:
        """Every worker's `value`, in the order of their ranks."""
        message = _encode(value).to(self.device)
        lengths = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        lengths[self.rank] = len(message)
        sizes = self.sum(lengths).tolist()
        padded = torch.cat([message, message.new_zeros(max(sizes) - len(message))])
        messages = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(messages, padded, group=self.group)
        return [_decode(message[:size]) for message, size in zip(messages, sizes, strict=True)]


def _encode(value: Any) -> Tensor:
    file = io.BytesIO()
    torch.save(value, file)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _decode(message: Tensor) -> Any:
    """Unlike torch's object collectives, this runs no code that a peer has pickled."""
    return torch.load(io.BytesIO(message.cpu().numpy().tobytes()), weights_only=True)
