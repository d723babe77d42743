"""Whole runs, which take turns: their time, and their score on held-out examples."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.fine_tuning.examples import IGNORED, SORTED_BATCHES, Example, flattened, padded
from benchmarks.fine_tuning.trainer import Recipe, Trainer
from benchmarks.fine_tuning.workloads import WORKLOADS, Workload
from benchmarks.harness import peak_mebibytes, table
from benchmarks.turns import Slot
from benchmarks.whole_runs import spread

TURNS = 10
_WARM_UP = 0.1


def _batches(
    examples: list[Example], size: int, recipe: Recipe, seed: int
) -> Iterator[list[Example]]:
    """A short run that groups by length sorts only the examples that it will see."""
    choose = random.Random(seed)
    epochs = (choose.sample(examples, len(examples)) for _ in itertools.count())
    stream, is_grouped = itertools.chain.from_iterable(epochs), recipe.arm.startswith("grouped")
    for first in range(0, recipe.steps, SORTED_BATCHES):
        count = min(SORTED_BATCHES, recipe.steps - first) if is_grouped else SORTED_BATCHES
        chunk = list(itertools.islice(stream, count * size))
        if is_grouped:
            chunk.sort(key=lambda example: len(example[0]))
        for start in choose.sample(range(0, len(chunk), size), count):
            yield chunk[start : start + size]


@torch.no_grad()
def _score(model: nn.Module, workload: Workload, examples: list[Example], device: str) -> float:
    """The accuracy in percent, or the loss for each label."""
    if workload.has_accuracy or not isinstance(examples[0][1], int):  # not a contrastive loss
        examples = sorted(examples, key=lambda example: len(example[0]))
    total = labels = 0
    for start in range(0, len(examples), workload.batch_size):
        batch = padded(examples[start : start + workload.batch_size])
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        output, count = model.eval()(**batch), int((batch["labels"] != IGNORED).sum())
        if workload.has_accuracy:
            total += 100 * int((output["logits"].argmax(1) == batch["labels"]).sum())
        else:
            total += count * float(output["loss"])
        labels += count
    return total / labels


def train(
    slot: Slot, name: str, recipe: Recipe, seed: int, splits: list[str], folder: Path, device: str
) -> dict[str, Any]:
    """The time is that of `boost` and of all steps, with a linear warm-up and decay."""
    workload, steps = WORKLOADS[name], recipe.steps
    with slot.taken() as next_turn:
        examples, tests = (workload.examples(folder, split) for split in ("train", "test"))
        for rows in (examples, tests):
            random.Random(0).shuffle(rows)
        first = workload.validation_rows
        held_out = {"validation": examples[:first], "test": tests[: workload.test_rows]}
        trainer = Trainer(name, recipe, seed, device)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            trainer.optimizer,
            lambda t: min((t + 1) / (_WARM_UP * steps), (1 - t / steps) / (1 - _WARM_UP), 1),
        )
        batches = _batches(examples[first:], workload.batch_size, recipe, seed)
        collate, times = flattened if recipe.arm == "flattened" else padded, []
        for turn in range(1, slot.turns + 1):
            next_turn()
            for batch in itertools.islice(batches, turn * steps // slot.turns - len(times)):
                times.append(trainer.step(collate(batch)))
                scheduler.step()
        peak = peak_mebibytes(device)
        next_turn()
        return {
            "seconds": trainer.boost_seconds + sum(times),
            "first_step_seconds": times[0],
            "peak_mib": peak,
            **{split: _score(trainer.model, workload, held_out[split], device) for split in splits},
            "applied": trainer.run.applied if trainer.run else [],
        }


def key(suite: str, name: str, recipe: Recipe, seed: int) -> str:
    return "/".join(map(str, (suite, name, *recipe, seed)))


def summary(measurements: dict[str, Any], suite: str) -> str:
    groups = defaultdict(list)
    for name, run in measurements.items():
        own, *settings = name.split("/")
        if own == suite:
            groups[tuple(settings[:-1])].append(run)
    figures = ["validation"] if suite == "search" else ["seconds", "validation", "test"]
    rows = []
    for settings, runs in groups.items():
        digits = 1 if WORKLOADS[settings[0]].has_accuracy else 3
        cells = [spread([r[f] for r in runs], 0 if f == "seconds" else digits) for f in figures]
        rows.append([*("" if s == "None" else s for s in settings), len(runs), *cells])
    headings = ["Workload", "Arm", "Steps", "Learning rate", "The second", "Seeds"]
    return table([*headings, *map(str.capitalize, figures)], rows)
