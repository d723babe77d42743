"""Whole runs, which take turns: their time, their memory, and their score on held-out examples."""

import contextlib
import gc
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.fine_tuning import arms
from benchmarks.fine_tuning.arms import Recipe
from benchmarks.fine_tuning.examples import IGNORED, Batch, flattened
from benchmarks.fine_tuning.preferences import train_on_pairs
from benchmarks.fine_tuning.workloads import WORKLOADS, Workload
from benchmarks.harness import clock, peak_mebibytes
from benchmarks.peers import import_peer
from benchmarks.turns import Slot
from sooner import boost, integrations

TURNS = 10
_WARM_UP = 0.1
# Hugging Face's `group_by_length` sorts this many batches at a time.
_SORTED_BATCHES = 50


def batches_of(
    workload: Workload, examples: list[Any], recipe: Recipe, seed: int
) -> Iterator[Batch]:
    """All arms see the same examples in each stretch that "grouped" sorts."""
    choose, size = random.Random(seed), workload.batch_size
    stream = (own for _ in itertools.count() for own in choose.sample(examples, len(examples)))
    collate = flattened if recipe.arm in ("flattened", "padding-free") else workload.collate
    for first in range(0, recipe.steps, _SORTED_BATCHES):
        chunk = list(itertools.islice(stream, min(_SORTED_BATCHES, recipe.steps - first) * size))
        batches = [chunk[start : start + size] for start in range(0, len(chunk), size)]
        if recipe.arm == "grouped":
            chunk.sort(key=lambda example: len(example[0]))
            batches = [chunk[start : start + size] for start in range(0, len(chunk), size)]
            random.Random(seed + first).shuffle(batches)
        yield from map(collate, batches)


def _to(device: str, batch: Batch) -> Batch:
    return {key: own.to(device) if torch.is_tensor(own) else own for key, own in batch.items()}


def take_step(
    workload: Workload, model: nn.Module, optimizer: Any, batch: Batch, autocast: Any
) -> float:
    with autocast:
        loss = workload.loss(model, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def autocast_of(arm: str, device: str) -> Any:
    is_lowered = arms.is_lowered(arm, device)
    return torch.autocast(device, torch.bfloat16) if is_lowered else contextlib.nullcontext()


@torch.no_grad()
def _score(model: nn.Module, workload: Workload, examples: list[Any], device: str) -> float:
    """The accuracy in percent, or the loss for each label. All arms get the expert's precision."""
    if workload.has_accuracy:
        examples = sorted(examples, key=lambda example: len(example[0]))
    total = labels = 0
    for start in range(0, len(examples), workload.batch_size):
        batch = _to(device, workload.collate(examples[start : start + workload.batch_size]))
        with autocast_of("padded", device):
            output, count = model.eval()(**batch), int((batch["labels"] != IGNORED).sum())
        if workload.has_accuracy:
            total += 100 * int((output["logits"].argmax(1) == batch["labels"]).sum())
        else:
            total += count * float(output["loss"])
        labels += count
    return total / labels


class _Stopwatch:
    """Times the steps of one run, and stands still while other runs have their turns."""

    def __init__(self, next_turn: Callable[[], None], steps: int, device: str) -> None:
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self._next_turn, self._device, self._period = next_turn, device, -(-steps // TURNS)

    def start(self) -> None:
        gc.collect()  # in a forked process, the first collection copies the parent's heap
        self._next_turn()
        self._since = clock(self._device)

    def end_step(self, loss: float) -> None:
        self.seconds.append(round(clock(self._device) - self._since, 4))
        self.losses.append(loss)
        if len(self.seconds) % self._period == 0:
            self._next_turn()
        self._since = clock(self._device)


def train(
    slot: Slot, name: str, recipe: Recipe, seed: int, folder: Path, device: str
) -> dict[str, Any]:
    """The first step's time includes `boost`. The schedule is a linear warm-up and decay."""
    workload, (arm, steps, *_), run = WORKLOADS[name], recipe, None
    with slot.taken() as next_turn:
        if arm == "unsloth":
            import_peer("unsloth")
        examples, tests = (workload.examples(folder, split) for split in ("train", "test"))
        for rows in (examples, tests):
            random.Random(0).shuffle(rows)
        first = workload.validation_rows
        held_out = {"validation": examples[:first], "test": tests[: workload.test_rows]}
        torch.manual_seed(seed)
        model, optimizer = arms.set_up(workload, recipe, device)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda t: min((t + 1) / (_WARM_UP * steps), (1 - t / steps) / (1 - _WARM_UP), 1),
        )
        watch, level = _Stopwatch(next_turn, steps, device), arms.LEVELS.get(arm)
        if workload.loss is None:
            callbacks = [integrations.HuggingFaceCallback(level)] if level else []
            train_on_pairs(
                *(model, (optimizer, scheduler), examples, callbacks, watch.start, watch.end_step),
                max_steps=steps,
                per_device_train_batch_size=workload.batch_size,
                seed=seed,
            )
            run = callbacks[0].run if callbacks else None
        else:
            batches = list(batches_of(workload, examples[first:], recipe, seed))
            watch.start()
            if level:
                run = boost(model, optimizer, level, total_steps=steps)
            for batch in batches:
                autocast = autocast_of(arm, device)
                loss = take_step(workload, model, optimizer, _to(device, batch), autocast)
                scheduler.step()
                watch.end_step(loss)
        result = {"seconds": sum(watch.seconds), "peak_mib": peak_mebibytes(device)}
        next_turn()
        methods = run.as_dict()["methods"] if run else {}
        return result | {
            **{key: _score(model, workload, own, device) for key, own in held_out.items() if own},
            "last_loss": watch.losses[-1],
            "applied": {key: methods[key]["detail"] for key in run.applied} if run else {},
            "step_seconds": watch.seconds,
        }
