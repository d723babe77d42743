"""Whole runs of MiniLM on Banking77: their time, and their accuracy on held-out questions."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.fine_tuning.steps import Recipe, Trainer
from benchmarks.fine_tuning.workloads import SORTED_BATCHES, WORKLOADS, Example, banking77, padded
from benchmarks.harness import table
from benchmarks.whole_runs import spread

ARMS = ("plain", "tuned", "grouped", "safe", "fast")
_WARM_UP, _VALIDATION_ROWS, _SCORING_BATCH = 0.1, 1000, 50


def _batches(examples: list[Example], seed: int, *, by_length: bool) -> Iterator[list[Example]]:
    choose, size = random.Random(seed), WORKLOADS["minilm"].batch_size
    epochs = (choose.sample(examples, len(examples)) for _ in itertools.count())
    stream = itertools.chain.from_iterable(epochs)
    while True:
        chunk = list(itertools.islice(stream, SORTED_BATCHES * size))
        if by_length:
            chunk.sort(key=lambda example: len(example[0]))
        for start in choose.sample(range(0, len(chunk), size), SORTED_BATCHES):
            yield chunk[start : start + size]


@torch.no_grad()
def _accuracy(model: nn.Module, examples: list[Example], device: str) -> float:
    ordered, right = sorted(examples, key=lambda example: len(example[0])), 0
    for start in range(0, len(ordered), _SCORING_BATCH):
        batch = padded(ordered[start : start + _SCORING_BATCH])
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        right += int((model.eval()(**batch).logits.argmax(1) == batch["labels"]).sum())
    return 100 * right / len(examples)


def measure(arm: str, recipe: Recipe, folder: Path, device: str) -> dict[str, Any]:
    """The time is that of `boost` and of all steps, with a linear warm-up and decay."""
    examples, steps = banking77(folder), recipe.steps
    random.Random(0).shuffle(examples)
    held_out = {"validation": examples[:_VALIDATION_ROWS], "test": banking77(folder, "test")}
    trainer = Trainer("minilm", arm, device, recipe)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        trainer.optimizer,
        lambda step: min((step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP), 1),
    )
    batches = _batches(examples[_VALIDATION_ROWS:], recipe.seed, by_length=arm == "grouped")
    seconds = trainer.boost_seconds
    for batch in itertools.islice(batches, steps):
        seconds += trainer.step(padded(batch))
        scheduler.step()
    return {
        "seconds": seconds,
        **{split: _accuracy(trainer.model, rows, device) for split, rows in held_out.items()},
        "applied": trainer.run.applied if trainer.run else [],
    }


def key(arm: str, recipe: Recipe) -> str:
    return "/".join(map(str, ("quality", arm, *recipe)))


def summary(measurements: dict[str, Any]) -> str:
    groups = defaultdict(list)
    for name, run in measurements.items():
        suite, *settings = name.split("/")
        if suite == "quality":
            groups[tuple(settings[:-1])].append(run)
    figures = ("seconds", "validation", "test")
    rows = [
        [*settings, len(runs), *(spread([run[name] for run in runs], 1) for name in figures)]
        for settings, runs in groups.items()
    ]
    headings = ["Arm", "Steps", "Learning rate", "The head's", "Seeds", "Seconds"]
    return table([*headings, "Validation (%)", "Test (%)"], rows)
