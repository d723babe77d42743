"""Short runs of small models on Python's standard library, scored by the validation loss."""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, get_type_hints

import torch
from torch import Tensor, nn

from benchmarks.ideas.optimizer import Optimizers, Recipe
from benchmarks.models import GPT, ByteMLP, loss_of
from benchmarks.workloads import Batches, library_text, text_windows


class Problem(NamedTuple):
    model: Callable[[], nn.Module]
    batch_size: int
    length: int


PROBLEMS = {
    "gpt": Problem(partial(GPT, 96, 2), 16, 128),
    "small-batch gpt": Problem(partial(GPT, 128, 2), 4, 64),
    "dense": Problem(ByteMLP, 1024, 16),
}


def parse(trial: str) -> tuple[Problem, Recipe]:
    """A trial is a problem, steps, a learning rate and settings, as in gpt:200:0.012:head=3."""
    name, steps, learning_rate, *settings = trial.split(":")
    kinds, pairs = get_type_hints(Recipe), (setting.split("=") for setting in settings)
    values = {key: kinds[key](value) for key, value in pairs}
    return PROBLEMS[name], Recipe(int(steps), float(learning_rate), **values)


def _batches(problem: Problem, split: str, seed: int, is_dense: bool) -> Batches:
    tokens = torch.frombuffer(bytearray(library_text(split)), dtype=torch.uint8)
    for x, y in text_windows(tokens, problem.batch_size, problem.length, seed):
        yield x, y[:, -1] if is_dense else y


def _sinusoids(table: Tensor) -> Tensor:
    rows, width = table.shape
    frequencies = torch.logspace(0, -1, width // 2, base=rows) * math.pi / 2
    angles = torch.arange(rows)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1) * math.sqrt(2) * table.std()


def run(trial: str) -> dict[str, float]:
    problem, recipe = parse(trial)
    torch.set_num_threads(1)
    torch.manual_seed(recipe.seed)
    model = problem.model()
    is_dense = isinstance(model, ByteMLP)
    with torch.no_grad():
        for table in (m.weight for m in model.modules() if isinstance(m, nn.Embedding)):
            table.mul_(1 if recipe.hidden == "adamw" else recipe.embedding_size)
        if recipe.sinusoids:
            model.positions.weight.copy_(recipe.sinusoids * _sinusoids(model.positions.weight))
    optimizers, start = Optimizers(model, recipe), time.process_time()
    for x, y in itertools.islice(_batches(problem, "train", recipe.seed, is_dense), recipe.steps):
        loss_of(model(x), y).backward()
        optimizers.step()
    seconds = time.process_time() - start
    count = 2**16 // (problem.batch_size * (1 if is_dense else problem.length))
    with torch.no_grad():
        batches = itertools.islice(_batches(problem, "validation", 0, is_dense), count)
        loss = sum(loss_of(model(x), y).item() for x, y in batches) / count
    return {"loss": loss, "seconds": seconds}
