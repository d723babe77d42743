"""How much of the bare loop's gain in step time is left under each framework."""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

import sooner
from benchmarks.harness import Options, Results, clock, in_new_process, table
from benchmarks.models import loss_of
from benchmarks.peers import import_peer
from benchmarks.turns import Conductor, Slot
from benchmarks.workloads import WORKLOADS
from sooner import integrations

_WORKLOAD = WORKLOADS["ResNet-20"]
# The first steps hold autotuning. In each later turn, the first step warms the caches again.
_WARM_UP_TURNS, _STEPS_PER_TURN = 1, 3


class _Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = _WORKLOAD.model()

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": loss_of(self.network(x), labels)}


class _Batches(torch.utils.data.IterableDataset):
    """Times each step as the gap between two batches, so a framework's own work counts."""

    def __init__(self, options: Options, turns: int, next_turn: Callable[[], None]) -> None:
        self._options, self._turns, self._next_turn = options, turns, next_turn
        self.seconds: list[float] = []

    def __len__(self) -> int:
        return self._turns * _STEPS_PER_TURN

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        device, batches = self._options.device, _WORKLOAD.batches(self._options)
        for turn, index in itertools.product(range(self._turns), range(_STEPS_PER_TURN)):
            if not index:
                self._next_turn()
            (x, y), start = next(batches), clock(device)
            yield {"x": x.to(device), "labels": y.to(device)}
            if index and turn >= _WARM_UP_TURNS:
                self.seconds.append(clock(device) - start)


def _bare(model: nn.Module, optimizer: Any, batches: _Batches, boosts: bool) -> None:
    if boosts:
        sooner.boost(model, optimizer, total_steps=len(batches))
    for batch in batches:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def _hugging_face(model: nn.Module, optimizer: Any, batches: _Batches, boosts: bool) -> None:
    transformers = import_peer("transformers")

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(batches, batch_size=None)

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        on_cpu = next(model.parameters()).is_cpu
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=1, use_cpu=on_cpu, **quiet
        )
        callbacks = [integrations.HuggingFaceCallback()] if boosts else []
        Trainer(model, arguments, optimizers=(optimizer, None), callbacks=callbacks).train()


def _lightning(model: nn.Module, optimizer: Any, batches: _Batches, boosts: bool) -> None:
    lightning = import_peer("lightning")

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.classifier = model

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.classifier(**batch)["loss"]

        def configure_optimizers(self) -> Any:
            return optimizer

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    lightning.Trainer(
        accelerator=next(model.parameters()).device.type,
        devices=1,
        max_epochs=1,
        callbacks=[integrations.LightningCallback()] if boosts else [],
        **dict.fromkeys(quiet, False),
    ).fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))


_BARE = "The bare loop"
_LOOPS = {_BARE: _bare, "Hugging Face Trainer": _hugging_face, "Lightning": _lightning}


def _step_seconds(loop: str, boosts: bool, options: Options, slot: Slot) -> list[float]:
    with slot.taken() as next_turn:
        torch.manual_seed(0)
        model, batches = _Classifier().to(options.device), _Batches(options, slot.turns, next_turn)
        _LOOPS[loop](model, _WORKLOAD.optimizer(model, _WORKLOAD.rate, None), batches, boosts)
    return batches.seconds


def _time_in_turns(options: Options) -> dict[str, list[float]]:
    arms = list(itertools.product(_LOOPS, (False, True)))
    turns = _WARM_UP_TURNS + (1 if options.quick else 25)
    with ThreadPoolExecutor(len(arms)) as threads, Conductor(turns) as conductor:
        runs = {}
        for arm in arms:
            runs[arm] = threads.submit(in_new_process, _step_seconds, *arm, options, conductor.slot)
            conductor.admit(runs[arm])
        conductor.conduct()
    return {
        loop: [statistics.median(runs[loop, boosts].result()) for boosts in (False, True)]
        for loop in _LOOPS
    }


def run(results: Results, options: Options) -> str:
    seconds = results.measure("trainers/ResNet-20", _time_in_turns, options)
    gains = {loop: plain / boosted for loop, (plain, boosted) in seconds.items()}
    rows = [
        [
            *(loop, *(f"{1e3 * value:.0f}" for value in seconds[loop])),
            *(f"{gain:.2f}×", f"{(gain - 1) / (gains[_BARE] - 1):.0%}"),
        ]
        for loop, gain in gains.items()
    ]
    return table(["Loop", "Plain (ms)", '"safe" (ms)', "Gain", "Share of the bare gain"], rows)
