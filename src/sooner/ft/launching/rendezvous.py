"""What a worker can know of the elastic torchrun that started it, and of its rendezvous."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.run import get_args_parser, parse_min_max_nnodes

_C10D_PORT = 29400


def is_running(pid: int) -> bool:
    """A process that has ended but was not yet waited for is not."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@dataclass(frozen=True)
class Agent:
    pid: int
    min_nodes: int
    max_nodes: int
    # Of the rendezvous, whose store lasts through all of torchrun's restarts.
    address: tuple[str, int]
    run_id: str

    @property
    def node(self) -> str:
        return f"{socket.gethostname()}:{self.pid}"

    def connect(self, timeout: float) -> Store:
        return TCPStore(*self.address, timeout=timedelta(seconds=timeout))

    def sees_waiting_node(self, store: Store) -> bool:
        """Then it stops its workers only to start them again."""
        backend = C10dRendezvousBackend(store, self.run_id)
        handler = DynamicRendezvousHandler.from_backend(
            self.run_id, store, backend, self.min_nodes, self.max_nodes, local_addr="onlooker"
        )
        return bool(handler.num_nodes_waiting())


def elastic_agent() -> Agent | None:
    """The parent, if it is `torchrun --nnodes MIN:MAX` with the c10d rendezvous, on Linux.

    torchrun tells its workers neither MIN nor the rendezvous, so they come from its command line.
    """
    command = Path(f"/proc/{os.getppid()}/cmdline")
    if "TORCHELASTIC_RUN_ID" not in os.environ or not command.exists():
        return None
    words = os.fsdecode(command.read_bytes()).split("\0")[:-1]
    names = [Path(word).name for word in words]
    start = next((i for i, n in enumerate(names) if n in ("torchrun", "torch.distributed.run")), -1)
    if start < 0:
        return None
    options = get_args_parser().parse_args(words[start + 1 :])
    least, most = parse_min_max_nnodes(options.nnodes)
    if least == most or options.rdzv_backend != "c10d" or options.standalone:
        return None
    address = parse_rendezvous_endpoint(options.rdzv_endpoint, _C10D_PORT)
    return Agent(os.getppid(), least, most, address, os.environ["TORCHELASTIC_RUN_ID"])
