"""What one process measures: an arm's step time, or a whole run's time and accuracy."""

import contextlib
import fcntl
import itertools
import os
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler

import sooner
from benchmarks.gpu.workloads import WORKLOADS, Workload
from benchmarks.harness import clock, peak_mebibytes
from benchmarks.models import logits_of
from sooner.demo import training
from sooner.demo.data import Split
from sooner.demo.resnet import ResNet
from sooner.hardware.devices import has_native_bfloat16

# "Graphs" is level "safe" with CUDA graphs asked for, which no level chooses yet.
ARMS = ("plain", "expert", "safe", "graphs", "fast")
# Long enough for the autotuner to try every way of compiling.
_LONG_RUN, _TOY_RUN = 10_000_000, 20
_MOST_TUNING_STEPS = 1000
_UNTIMED = {"use": "untimed"}


@dataclass(frozen=True)
class Setting:
    device: str
    # Tiny models, a few steps and no compilation: it only shows that the code works.
    toy: bool


class Trainer:
    """The expert has autocast, a fused optimizer, `torch.compile` and the usual switches."""

    def __init__(self, workload: Workload, arm: str, setting: Setting, **options: Any) -> None:
        self.device, is_expert = setting.device, arm == "expert"
        self.model = self.forward = workload.model.to(self.device).train()
        self.dtype = None
        if is_expert:
            torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
            self.model.to(memory_format=torch.channels_last)
            self.forward = self.model if setting.toy else torch.compile(self.model)
            if has_native_bfloat16(torch.device(self.device)):
                self.dtype = torch.bfloat16
            elif self.device == "cuda":
                self.dtype = torch.float16
            for weight in self.model.parameters() if self.dtype else ():
                if not weight.requires_grad and weight.dim() > 1:
                    weight.data = weight.data.to(self.dtype)
        self.scaler = torch.amp.GradScaler(self.device, enabled=self.dtype == torch.float16)
        self.optimizer = workload.optimizer(self.model, workload.learning_rate, is_expert or None)
        self.run = None
        if arm == "graphs":
            options["config"] = {"cuda_graphs": _UNTIMED}
            options["skip"] = ["dead_rows", "adapters"]  # they must see each pass
        elif setting.toy and workload.is_fine_tuning:
            options["config"] = {"dead_rows": _UNTIMED}  # blocks so small would not repay it
        if arm in ("safe", "graphs", "fast"):
            level = "fast" if arm == "fast" else "safe"
            options["pretrained"] = workload.is_fine_tuning
            self.run = sooner.boost(self.model, self.optimizer, level, **options)

    def step(self, inputs: dict[str, Tensor], targets: Tensor | None) -> Tensor:
        if self.dtype is None:
            output = self.forward(**inputs)
        else:
            with torch.autocast(self.device, self.dtype):
                output = self.forward(**inputs)
        loss = (
            output.loss if targets is None else F.cross_entropy(logits_of(output).float(), targets)
        )
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def report(self) -> list[str] | None:
        return self.run.report().splitlines() if self.run else None


def _is_tuning(run: sooner.Run | None) -> bool:
    if run is None or run.updates >= _MOST_TUNING_STEPS:
        return False
    tuner = run._runtime.tuner
    # A compilation that is due in the next update has not unsettled it yet.
    return not (tuner.is_settled and tuner.idle_updates)


@contextlib.contextmanager
def _own_turn(lock: Path) -> Iterator[None]:
    """Processes take turns on the device, so that autotuning is fair. Compiling needs no turn."""

    def take(*_: Any) -> None:
        fcntl.flock(file, fcntl.LOCK_EX)

    def give(*_: Any) -> None:
        torch.cuda.empty_cache()
        fcntl.flock(file, fcntl.LOCK_UN)

    def give_to_compile(event: CallbackArgs) -> None:
        if event.callback_trigger in (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD):
            give()

    with lock.open("a") as file:
        take()
        callback_handler.register_start_callback(give_to_compile)
        callback_handler.register_end_callback(take)
        try:
            yield
        finally:
            callback_handler.clear()
            give()


@contextlib.contextmanager
def _empty_caches(*variables: str) -> Iterator[None]:
    """For the rest of this process, which serves one job."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update({variable: f"{folder}/{variable}" for variable in variables})
        yield


def step_time(name: str, arm: str, setting: Setting, lock: Path) -> Iterator[dict[str, Any]]:
    """Gets ready, and then times steady steps. The host runs ahead, as in a real loop."""
    torch.manual_seed(0)
    workload, device = WORKLOADS[name](setting.toy), setting.device
    batches = itertools.cycle(
        ({key: t.to(device) for key, t in inputs.items()}, None if y is None else y.to(device))
        for inputs, y in workload.batches
    )
    # Smaller images would make the steps of "fast" incomparable with the others.
    skip = ["resizing", *["compile"] * setting.toy]
    length = _TOY_RUN if setting.toy else _LONG_RUN
    trainer = Trainer(workload, arm, setting, total_steps=length, skip=skip)

    def one_round() -> tuple[float, Tensor]:
        count, began = 1 if setting.toy else len(workload.batches), clock(device)
        losses = [trainer.step(*batch) for batch in itertools.islice(batches, count)]
        return (clock(device) - began) / count, losses[-1]

    # Timings that another arm has stored must not decide for this one.
    with _own_turn(lock), _empty_caches("SOONER_CACHE_DIR"):
        one_round()
        while _is_tuning(trainer.run):
            one_round()
        one_round()
    yield {}
    one_round()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds, losses = zip(*(one_round() for _ in range(3)), strict=True)
    if not losses[-1].isfinite():
        raise FloatingPointError(f"the loss is {float(losses[-1])}")
    yield {
        "seconds": statistics.median(seconds),
        "peak_mib": peak_mebibytes(device),
        "report": trainer.report(),
    }


def whole_run(arm: str, steps: int, images: Path, setting: Setting) -> Iterator[dict[str, Any]]:
    """ResNet-20, with its schedule fitted to `steps`. Tuning counts, from empty caches."""
    yield {}
    splits = torch.load(images, weights_only=True)
    train = Split(*(tensor.to(setting.device) for tensor in splits["train"]))
    test = Split(*splits["test"])[: 16 if setting.toy else None]
    torch.manual_seed(0)
    model = ResNet((2,)) if setting.toy else ResNet()
    batches = training.batches(train, 4 if setting.toy else 128, seed=0)
    with _empty_caches("SOONER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        start = clock(setting.device)
        workload = Workload(model, [], training.make_optimizer, 0.2)
        trainer = Trainer(workload, arm, setting, total_steps=steps)
        scheduler = training.make_scheduler(trainer.optimizer, steps)
        for x, y in itertools.islice(batches, steps):
            trainer.step({"x": x}, y)
            scheduler.step()
        seconds = clock(setting.device) - start
    accuracy = training.accuracy(model, test)
    yield {"steps": steps, "seconds": seconds, "accuracy": accuracy, "report": trainer.report()}
