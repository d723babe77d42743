"""Runs that are timed from the call of `boost` on."""

import itertools
import json
import random
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

import sooner
from benchmarks.autotuning.neighbour import noisy_neighbour
from benchmarks.harness import Options, clock, new_process, peak_mebibytes
from benchmarks.models import loss_of
from benchmarks.peers import import_peer
from benchmarks.workloads import WORKLOADS, adamw, library_text

Batches = Iterator[tuple[tuple[Tensor, ...], Tensor]]
_VOCABULARY, _CLASSES, _STEPS_PER_TURN = 30522, 77, 10


def _bert(width: int, layers: int, heads: int) -> nn.Module:
    transformers = import_peer("transformers")
    config = transformers.BertConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        num_labels=_CLASSES,
    )
    return transformers.BertForSequenceClassification(config)


def _padded_lines(size: int) -> Batches:
    """Lines of the standard library, a token for each word, padded to the batch's longest."""
    lines = [line for line in library_text("train").splitlines() if len(line.split()) > 2]
    generator = random.Random(0)
    while True:
        words = (re.findall(rb"\w+|\S", line) for line in generator.sample(lines, size))
        rows = [torch.tensor([1 + zlib.crc32(w) % (_VOCABULARY - 1) for w in row]) for row in words]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        yield (tokens, (tokens > 0).long()), tokens[:, 0] % _CLASSES


def _workload(name: str, options: Options) -> tuple[nn.Module, torch.optim.Optimizer, Batches]:
    torch.manual_seed(0)
    if name == "ResNet-20":
        model, workload = WORKLOADS[name].model().to(options.device), WORKLOADS[name]
        batches = workload.source(options, 32, workload.extent)
        return model, workload.optimizer(model, workload.rate, None), _as_arguments(batches)
    model = _bert(64, 2, 2) if options.quick else _bert(1024, 24, 16)
    batches = _padded_lines(16)
    return model.to(options.device), adamw(model, 3e-5), batches


def _as_arguments(batches: Iterator[tuple[Tensor, Tensor]]) -> Batches:
    return (((x,), y) for x, y in batches)


class Loop:
    """One in each process."""

    current: "Loop"

    def __init__(self, name: str, steps: int, boost: dict[str, Any] | None, options: Options):
        self.model, self.optimizer, batches = _workload(name, options)
        self._batches, self._device = iter(list(itertools.islice(batches, steps))), options.device
        start = clock(self._device)
        if boost is not None:
            self.run = sooner.boost(self.model, self.optimizer, total_steps=steps, **boost)
        self.seconds = clock(self._device) - start

    def train(self, steps: int) -> float:
        start = clock(self._device)
        for inputs, targets in itertools.islice(self._batches, steps):
            output = self.model(*(tensor.to(self._device) for tensor in inputs))
            loss_of(output, targets.to(self._device)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.seconds += clock(self._device) - start
        return self.seconds

    @property
    def choices(self) -> dict[str, Any]:
        return json.loads(self.run.report().splitlines()[-1])


def settled_choices(name: str, steps: int, options: Options) -> dict[str, Any]:
    loop = Loop(name, steps, {}, options)
    while not (loop.run.finished or loop.run._runtime.tuner.is_settled):
        loop.train(1)
    return loop.choices


def _start(*arguments: Any) -> None:
    Loop.current = Loop(*arguments)


def _take_turn() -> float:
    return Loop.current.train(_STEPS_PER_TURN)


def _report() -> list[str]:
    return Loop.current.run.report().splitlines()


def beside_pinned(
    name: str, steps: int, pins: dict[str, Any], is_noisy: bool, options: Options
) -> dict[str, Any]:
    """The two runs take turns, each in its own process, so that drift hits both alike."""
    arms, seconds = {"autotuned": {}, "pinned": {"config": pins}}, {}
    with ExitStack() as stack:
        processes = {label: stack.enter_context(new_process()) for label in arms}
        for label, process in processes.items():
            process.submit(_start, name, steps, arms[label], options).result()
        if is_noisy:
            stack.enter_context(noisy_neighbour())
        for _ in range(0, steps, _STEPS_PER_TURN):
            for label, process in processes.items():
                seconds[label] = process.submit(_take_turn).result()
        return {**seconds, "report": processes["autotuned"].submit(_report).result()}


def first_step(name: str, arm: str, options: Options) -> dict[str, Any]:
    """The peak is that of three steps, since the second is the first with an optimizer's state."""
    loop = Loop(name, 1000, {} if arm == "safe" else None, options)
    seconds = loop.train(1)
    loop.train(2)
    parameters = sum(p.numel() for p in loop.model.parameters())
    return {
        "seconds": seconds,
        "peak_mib": peak_mebibytes(options.device),
        "parameters": parameters,
    }
