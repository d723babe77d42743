"""dim_reduce on ResNet-20 beside the same time spent on decaying the rate, and a large basis."""

import copy
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import sooner
from benchmarks.harness import Options, Results, in_new_process, peak_mebibytes, table
from benchmarks.models import resnet50
from benchmarks.tasks import TASKS
from sooner.demo.resnet import ResNet
from sooner.methods import DimReduce, Snapshots
from sooner.methods.mindspore.dim_reduce.basis import find_basis

_FIRST_STEPS, _SECOND_STEPS, _WARM_UP_STEPS, _SNAPSHOTS = 480, 80, 50, 40


def _two_endings(options: Options, native_bfloat16: bool) -> dict[str, Any]:
    task, seed = TASKS["resnet"], options.seeds[0]
    first_steps, second_steps = (_SNAPSHOTS, 3) if options.quick else (_FIRST_STEPS, _SECOND_STEPS)
    torch.manual_seed(seed)
    model = task.model().to(options.device, memory_format=torch.channels_last)
    optimizer, batches = task.optimizer(model, task.rate, None), task.batches(options, seed)

    def step(batch: Any, share_of_rate: float) -> None:
        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(options.device, torch.bfloat16, enabled=native_bfloat16):
                logits = model(batch[0].to(options.device))
            loss = F.cross_entropy(logits.float(), batch[1].to(options.device))
            loss.backward()
            return loss

        optimizer.param_groups[0]["lr"] = task.rate * share_of_rate
        optimizer.step(closure)

    @torch.no_grad()
    def outcome(steps: int, start: float) -> dict[str, float]:
        seconds, score = time.perf_counter() - start, task.data.score(model.eval(), options, "test")
        model.train()
        return {"steps": steps, "seconds": seconds, "test": score}

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = sooner.boost(
            model, optimizer, "O0", methods=[Snapshots(folder)], total_steps=first_steps
        )
        for done, batch in enumerate(itertools.islice(batches, first_steps), 1):
            step(batch, min(1, done / _WARM_UP_STEPS))
        run.remove()
        results = {"first stage, at a constant rate": outcome(first_steps, start)}
        weights, start = copy.deepcopy(model.state_dict()), time.perf_counter()
        run = sooner.boost(model, optimizer, "O0", methods=[DimReduce(weight_load_dir=folder)])
        for batch in itertools.islice(batches, second_steps):
            step(batch, 1)
        run.remove()
        results["then dim_reduce"] = outcome(second_steps, start)
    model.load_state_dict(weights)
    seconds, start, steps = results["then dim_reduce"]["seconds"], time.perf_counter(), 0
    while (share := 1 - (time.perf_counter() - start) / seconds) > 0:
        step(next(batches), share)
        steps += 1
    return {**results, "or a linear decay": outcome(steps, start)}


@torch.no_grad()
def _write_snapshots(folder: Path, quick: bool) -> dict[str, tuple[int, ...]]:
    weights = {
        name: p.detach() for name, p in (ResNet() if quick else resnet50()).named_parameters()
    }
    noise = torch.randn(max(p.numel() for p in weights.values()) + _SNAPSHOTS) * 1e-3
    for index in range(_SNAPSHOTS):
        for weight in weights.values():
            weight += noise[index : index + weight.numel()].view_as(weight)
        torch.save(weights, folder / f"{index}.pt")
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def _build(folder: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, float]:
    start = time.perf_counter()
    basis = find_basis(shapes, 32, None, folder, timeout=1)
    seconds = time.perf_counter() - start
    return {"parameters": basis.shape[1], "seconds": seconds, "peak_mib": peak_mebibytes("cpu")}


def _large_basis(options: Options) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        shapes = in_new_process(_write_snapshots, Path(folder), options.quick)
        return in_new_process(_build, Path(folder), shapes)


def run(results: Results, options: Options) -> str:
    native, key = results.setting["native_bfloat16"], f"dim_reduce/seed {options.seeds[0]}"
    stages = results.measure(key, in_new_process, _two_endings, options, native)
    basis = results.measure("dim_reduce/basis", _large_basis, options)
    rows = [
        [label, s["steps"], f"{s['seconds']:.0f}", f"{s['test']:.1f}"]
        for label, s in stages.items()
    ]
    return (
        f"{table(['Stage', 'Steps', 'Seconds', 'Test accuracy (%)'], rows)}\n\n"
        f"The basis of {basis['parameters']:,} parameters and {_SNAPSHOTS} snapshots took "
        f"{basis['seconds']:.0f} s, in a process of at most {basis['peak_mib']:.0f} MiB."
    )
