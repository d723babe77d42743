"""AdaSum's merge of ResNet-50's 25.6 million parameters on 4 workers, beside one all-reduce."""

import ctypes
import statistics
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sooner
from benchmarks.harness import Options, Results, peak_mebibytes, reset_peak, table
from benchmarks.models import resnet50
from benchmarks.ranks import on_ranks, timed
from sooner.demo.resnet import ResNet
from sooner.methods import AdaSum
from sooner.runtime.events import Update

_WORKERS, _ROUNDS = 4, 15


def _return_free_memory() -> None:
    """Or the merge's buffers could hide in memory that DDP's set-up has freed."""
    ctypes.CDLL(None).malloc_trim(0)


@torch.no_grad()
def _measure(node_size: int, quick: bool) -> dict[str, float]:
    model, method = ResNet() if quick else resnet50(), AdaSum(node_size)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sooner.boost(DistributedDataParallel(model), optimizer, "O0", methods=[method])
    weights = list(model.parameters())
    flat = torch.zeros(sum(p.numel() for p in weights))
    torch.manual_seed(dist.get_rank() // node_size)
    changes = [1e-3 * torch.randn_like(p) for p in weights]

    def merge() -> tuple[float, float]:
        """All that AdaSum adds to a step: keeping the old weights, and the merge itself."""
        seconds = timed(lambda: method.before_update(Update(ExitStack()), optimizer))
        torch._foreach_add_(weights, changes)
        return seconds, timed(method.after_update)

    _return_free_memory()
    resident = reset_peak()
    merge()
    merge()
    copies = (peak_mebibytes("cpu") - resident) * 2**20 / flat.nbytes
    rounds = [(*merge(), timed(lambda: dist.all_reduce(flat))) for _ in range(_ROUNDS)]
    keeping, merging, reducing = map(statistics.median, zip(*rounds, strict=True))
    return {
        "keeping_seconds": keeping,
        "merge_seconds": merging,
        "all_reduce_seconds": reducing,
        "extra_copies": copies,
    }


def run(results: Results, options: Options) -> str:
    rows = []
    for size in (1, 2):
        label = f"{_WORKERS // size} nodes of {size}"
        ranks = results.measure(f"merge/{label}", on_ranks, _WORKERS, _measure, size, options.quick)
        merging, reducing = ranks[0]["merge_seconds"], ranks[0]["all_reduce_seconds"]
        copies = max(rank["extra_copies"] for rank in ranks)
        ratios = (merging / reducing, (merging + ranks[0]["keeping_seconds"]) / reducing, copies)
        times = (f"{merging * 1e3:.0f}", f"{reducing * 1e3:.0f}")
        rows.append([label, *times, *(f"{ratio:.2f}" for ratio in ratios)])
    return table(
        [
            "Layout",
            "Merge (ms)",
            "All-reduce (ms)",
            "Ratio",
            "With the copy before the step",
            "Extra copies of the weights",
        ],
        rows,
    )
