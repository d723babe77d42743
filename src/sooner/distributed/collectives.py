"""A group of workers, and the few ways in which they talk."""

import io
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
# A worker's rank in the collectives, and the tensor that goes to it or is filled by it.
Transfer = tuple[int, Tensor]

_subgroups: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = (
    weakref.WeakKeyDictionary()
)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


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


class Collectives:
    """Every member must make the same calls in the same order."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)

    def node(self, size: int) -> "Collectives":
        """The `size` consecutive workers that this one is among."""
        first = self.rank // size * size
        ranks = dist.get_process_group_ranks(self.group)[first : first + size]
        return Collectives(subgroup(self.group, ranks), self.device)

    def wait(self, work: Any) -> None:
        """Every collective ends here."""
        work.wait()

    def start_sum(self, tensor: Tensor) -> Any:
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        self.wait(self.start_sum(tensor))
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        self.wait(dist.broadcast(tensor, group=self.group, async_op=True, group_src=source))
        return tensor

    def all_gather(
        self, tensor: Tensor, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Tensor]:
        rows = [torch.empty_like(tensor) for _ in range(self.size)]
        work = dist.all_gather(rows, tensor, group=self.group, async_op=True)
        meanwhile()
        self.wait(work)
        return rows

    def transfer(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def broadcast_object(self, value: Value, source: int = 0) -> Value:
        """The `value` of rank `source`, which is made of tensors and plain Python values."""
        message = encode(value).to(self.device)
        length = self.broadcast(torch.tensor([len(message)], device=self.device), source)
        if self.rank == source:
            self.broadcast(message, source)
            return value
        received: Value = decode(self.broadcast(message.new_empty(int(length)), source))
        return received

    def gather(self, value: Value) -> list[Value]:
        """Every worker's `value`, in the order of their ranks."""
        message = encode(value).to(self.device)
        sizes = [
            int(size) for size in self.all_gather(torch.tensor([len(message)], device=self.device))
        ]
        messages = self.all_gather(
            torch.cat([message, message.new_zeros(max(sizes) - len(message))])
        )
        return [decode(message[:size]) for message, size in zip(messages, sizes, strict=True)]


def gathered(collectives: Collectives | None, value: Value) -> list[Value]:
    """Also for a worker that is alone."""
    return [value] if collectives is None else collectives.gather(value)


def encode(value: Any) -> Tensor:
    file = io.BytesIO()
    torch.save(value, file)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def decode(message: Tensor) -> Any:
    """Unlike torch's object collectives, this runs no code that a peer has pickled."""
    return torch.load(io.BytesIO(message.cpu().numpy().tobytes()), weights_only=True)
