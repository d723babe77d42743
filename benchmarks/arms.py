"""The ways to train a workload: plain, tuned by hand, or boosted."""

import ctypes
import platform
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import sooner
from benchmarks.harness import Options, clock, new_process, peak_mebibytes
from benchmarks.models import loss_of
from benchmarks.tasks import TRAINABLE
from sooner.comparing.measuring import Booster
from sooner.demo import training
from sooner.hardware.devices import has_native_bfloat16

# MindSpore's O1 on top of level "safe".
SAFE_O1 = {"config": {"boost": {"mode": "manual", "less_bn": True, "grad_freeze": True}}}


@dataclass(frozen=True)
class Arm:
    # Any of "channels_last", "autocast", "fused", "allocator" and "compile", applied by hand.
    mix: tuple[str, ...] = ()
    # Arguments of `sooner.boost`, or None not to call it.
    boost: dict[str, Any] | None = field(default=None, hash=False)


def _keep_the_heap() -> None:
    """glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD."""
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 1 << 30)
    libc.mallopt(-1, 2**31 - 1)


class Trainer:
    """In a whole run, `boost` is the one that `sooner.compare` hands a task."""

    def __init__(
        self,
        name: str,
        arm: Arm,
        options: Options,
        seed: int = 0,
        rate: float | None = None,
        boost: Booster | None = None,
    ) -> None:
        workload = TRAINABLE[name]
        self.arm, self.device = arm, options.device
        self._loss = getattr(workload, "loss", loss_of)
        torch.manual_seed(seed)
        self.model = workload.model().to(self.device)
        if "channels_last" in arm.mix:
            self.model.to(memory_format=torch.channels_last)
        if "allocator" in arm.mix:
            _keep_the_heap()
        fused = "fused" in arm.mix or None
        self.optimizer = workload.optimizer(self.model, rate or workload.rate, fused)
        self.schedulers: list[torch.optim.lr_scheduler.LRScheduler] = []
        self.started, self.run = clock(self.device), None
        if boost is not None:
            self.run = boost(self.model, self.optimizer)
            if arm.boost is None:
                self.run.remove()  # the call has only started the clock
        elif arm.boost is not None:
            self.run = sooner.boost(self.model, self.optimizer, seed=seed, **arm.boost)
        self.forward = torch.compile(self.model) if "compile" in arm.mix else self.model

    def prepare(self, steps: int) -> None:
        """For a whole run of this length."""
        self.schedulers.append(training.make_scheduler(self.optimizer, steps))

    def _output(self, x: Tensor) -> Any:
        x = x.to(self.device)
        if "channels_last" in self.arm.mix and x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        with ExitStack() as scope:
            if "autocast" in self.arm.mix:
                scope.enter_context(torch.autocast(self.device, torch.bfloat16))
            return self.forward(x)

    def step(self, x: Tensor, y: Tensor) -> None:
        self.loss(self._output(x), y.to(self.device)).backward()
        self.update()

    @torch.no_grad()
    def validate(self, batches: list[tuple[Tensor, Tensor]]) -> None:
        """Only its time and its effect on the run count, so nothing is scored."""
        self.model.eval()
        for x, _ in batches:
            self._output(x)
        self.model.train()

    def loss(self, logits: Any, y: Tensor) -> Tensor:
        return self._loss(logits, y)

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        for scheduler in self.schedulers:
            scheduler.step()


class _Worker:
    """Lives in an arm's own process, and takes steps when asked."""

    current: "_Worker"

    def __init__(self, name: str, arm: Arm, options: Options) -> None:
        self.batches = TRAINABLE[name].batches(options)
        first_batch = next(self.batches)
        self.trainer = Trainer(name, arm, options)
        self.trainer.step(*first_batch)
        self.first_step = clock(options.device) - self.trainer.started


def _start(name: str, arm: Arm, options: Options) -> None:
    _Worker.current = _Worker(name, arm, options)


def _take_steps(count: int) -> list[float]:
    worker, seconds = _Worker.current, []
    for _ in range(count):
        batch = next(worker.batches)
        start = clock(worker.trainer.device)
        worker.trainer.step(*batch)
        seconds.append(clock(worker.trainer.device) - start)
    return seconds


def _settle() -> None:
    """Steps that autotuning is still timing do not count."""
    _take_steps(2)
    run = _Worker.current.trainer.run
    autotuner = run and run._runtime.tuner
    while autotuner and not autotuner.is_settled:
        _take_steps(1)


def _summary() -> dict[str, Any]:
    trainer = _Worker.current.trainer
    return {
        "first_step_seconds": _Worker.current.first_step,
        "peak_mib": peak_mebibytes(trainer.device),
        "report": trainer.run.report().splitlines() if trainer.run else None,
    }


def time_in_turns(
    name: str, arms: dict[str, Arm], options: Options, rounds: int, steps: int
) -> dict[str, dict[str, Any]]:
    """Step times of `arms`, each in its own process. They take turns, so drift hits all alike."""
    with ExitStack() as stack:
        processes = {label: stack.enter_context(new_process()) for label in arms}
        for label, process in processes.items():
            process.submit(_start, name, arms[label], options).result()
            process.submit(_settle).result()
        seconds: dict[str, list[float]] = {label: [] for label in arms}
        for _ in range(rounds):
            for label, process in processes.items():
                seconds[label] += process.submit(_take_steps, steps).result()
        return {
            label: {
                "median_seconds": statistics.median(seconds[label]),
                "least_seconds": min(seconds[label]),
                "mean_seconds": statistics.fmean(seconds[label]),
                "steps": len(seconds[label]),
                **process.submit(_summary).result(),
            }
            for label, process in processes.items()
        }


def _allocator(options: Options) -> list[str]:
    return ["allocator"] * (options.device == "cpu" and platform.libc_ver()[0] == "glibc")


def usual_expert(name: str, options: Options) -> Arm:
    """What the search among `expert_arms` finds for the tasks that the defaults were chosen on."""
    task, on_cpu = TRAINABLE[name], options.device == "cpu"
    needs_float32 = getattr(task, "needs_float32", False)
    is_lowered = has_native_bfloat16(torch.device(options.device)) and not needs_float32
    mix = ["fused", *["autocast"] * is_lowered, *["channels_last"] * task.takes_images]
    mix += _allocator(options)
    if on_cpu and is_lowered and name.startswith("gpt"):
        return Arm(tuple(mix), {"level": "O0", "config": {"attention": {"use": "matmul"}}})
    return Arm(tuple(mix))


def expert_arms(name: str, tuned: Arm, options: Options) -> dict[str, Arm]:
    """What a profile of the tuned arm could lead to. sooner only pins the attention kernel."""
    on_cpu = options.device == "cpu"
    kernels = ["default"]
    if not TRAINABLE[name].takes_images or "Attention" in repr(TRAINABLE[name].model()):
        kernels += ["matmul", "float32"] if on_cpu else ["flash", "efficient", "cudnn"]
    # Page faults can hide what the layout gains, and a slow attention kernel what autocast does.
    doubtful = {"channels-last": "channels_last"} if TRAINABLE[name].takes_images else {}
    needs_float32 = getattr(TRAINABLE[name], "needs_float32", False)
    if has_native_bfloat16(torch.device(options.device)) and not needs_float32:
        doubtful["autocast"] = "autocast"
    arms = {"tuned": tuned}
    mix = (*tuned.mix, *_allocator(options))
    for kernel in kernels:
        pin = {"level": "O0", "config": {"attention": {"use": kernel}}}
        boost = None if kernel == "default" else pin
        arms[f"{kernel} attention"] = Arm(mix, boost)
        for label, switch in doubtful.items():
            if switch not in mix:
                arms[f"{kernel} attention, {label}"] = Arm((switch, *mix), boost)
    return arms


def best_eager_mix(name: str, options: Options, native_bfloat16: bool) -> dict[str, Any]:
    """Times the mixes of channels-last and autocast, and the fullest without a fused optimizer.

    Emulated bfloat16 is many times slower than float32, so it is not tried.
    """
    has_images = TRAINABLE[name].takes_images
    mixes = [
        (*layout, *precision, "fused")
        for layout in [(), ("channels_last",)][: 1 + has_images]
        for precision in [(), ("autocast",)][: 1 + native_bfloat16]
    ]
    arms = {"+".join(mix): Arm(mix) for mix in [*mixes, mixes[-1][:-1]]}
    results = time_in_turns(name, arms, options, 1 if options.quick else 6, 1)
    # Over so few steps, a busy machine disturbs the fastest one least.
    times = {label: result["least_seconds"] for label, result in results.items()}
    return {"best": arms[min(times, key=times.__getitem__)].mix, "seconds": times}
