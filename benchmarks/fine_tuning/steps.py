"""The step time and the peak memory of each arm, and what autotuning adds to a run."""

import contextlib
import ctypes
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import sooner
from benchmarks.fine_tuning.workloads import WORKLOADS, Batch, draw, flattened, padded
from benchmarks.harness import clock, peak_mebibytes, table
from benchmarks.peers import import_peer
from sooner.autotune.hardware import has_native_bfloat16
from sooner.methods import DeadRows, Dropout

ARMS = ("plain", "tuned", "tuned, compiled", "grouped", "grouped, compiled", "flattened")
ARMS += ("safe", "safe, pinned")
_PINS = {"dead_rows": True, "allocator": True, "fused_optimizer": "fused", "compile": False}
_PINS |= {"attention": "default", "dropout": False}
_MOST_TUNING_STEPS = 200


class Recipe(NamedTuple):
    steps: int
    learning_rate: float
    head_learning_rate: float | None = None
    seed: int = 0


class Trainer:
    """The expert's arms, "grouped" and "flattened", are tuned and also set the allocator."""

    def __init__(self, name: str, arm: str, device: str, recipe: Recipe) -> None:
        self.device, level = device, arm.partition(",")[0]
        is_tuned = level not in ("plain", "safe", "fast")
        torch.manual_seed(recipe.seed)
        self.model = self.forward = WORKLOADS[name].model().to(device).train()
        groups = [{"params": [p for p in self.model.parameters() if p.requires_grad]}]
        if recipe.head_learning_rate:
            head = {"params": self.model.classifier.parameters(), "lr": recipe.head_learning_rate}
            groups = [{"params": self.model.base_model.parameters()}, head]
        self.optimizer = torch.optim.AdamW(groups, recipe.learning_rate, fused=is_tuned or None)
        self.is_lowered = is_tuned and has_native_bfloat16(torch.device(device))
        if arm.endswith("compiled"):
            self.forward = torch.compile(self.model, dynamic=True)
        if arm.startswith(("grouped", "flattened")):
            for threshold, size in ((-3, 1 << 30), (-1, 2**31 - 1)):  # glibc's mmap and trim
                ctypes.CDLL(None).mallopt(threshold, size)
        self.run, start = None, clock(device)
        if level in ("safe", "fast"):
            config = {name: {"use": use} for name, use in _PINS.items() if arm != level}
            self.run = sooner.boost(
                self.model, self.optimizer, level, config=config, total_steps=recipe.steps
            )
        self.boost_seconds = clock(device) - start

    def step(self, batch: Batch) -> float:
        """Returns its seconds."""
        batch = {k: v.to(self.device) if torch.is_tensor(v) else v for k, v in batch.items()}
        start = clock(self.device)
        with contextlib.ExitStack() as scope:
            if self.is_lowered:
                scope.enter_context(torch.autocast(self.device, torch.bfloat16))
            loss = self.forward(**batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return clock(self.device) - start


def _tokens(batches: list[Batch]) -> int:
    return sum(
        int(b["attention_mask"].sum()) if "attention_mask" in b else b["input_ids"].numel()
        for b in batches
    )


def measure(name: str, arm: str, folder: Path, device: str) -> dict[str, Any]:
    """A step's time is scaled to a batch of average length, since few are timed."""
    workload = WORKLOADS[name]
    examples, size = workload.examples(folder), workload.batch_size
    collate = flattened if arm == "flattened" else padded
    drawn = draw(examples, size, workload.timed_steps, 1, by_length=arm.startswith("grouped"))
    timed = list(map(collate, drawn))
    # No longer than the timed ones, so that every arm's peak memory is for the same batch.
    widest = max(batch["input_ids"].shape[1] for batch in timed)
    others = map(collate, draw(examples, size, _MOST_TUNING_STEPS, 2, by_length=False))
    others = (
        timed[:1] if arm != "safe" else [b for b in others if b["input_ids"].shape[1] <= widest]
    )
    recipe = Recipe(workload.run_length, workload.learning_rate)
    trainer, first = Trainer(name, arm, device, recipe), []
    for batch in others:
        first.append(trainer.step(batch))
        if arm == "safe" and trainer.run._runtime.lineup.supervisor.is_settled:
            break
    seconds = [trainer.step(batch) for batch in timed]
    per_token = sum(seconds) / _tokens(timed)
    return {
        "seconds": per_token * size * statistics.fmean(len(tokens) for tokens, _ in examples),
        "start_seconds": sum(first) - per_token * _tokens(others[: len(first)]),
        "first_steps": first,
        "timed_steps": seconds,
        "live_share": _tokens(timed) / sum(batch["input_ids"].numel() for batch in timed),
        "peak_mib": peak_mebibytes(device),
        "report": trainer.run.report().splitlines() if trainer.run else None,
    }


def idle_cost() -> dict[str, float]:
    """What both methods add to a step while they are off. A tiny model lets that show."""
    transformers, steps = import_peer("transformers"), []
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
    tokens = torch.randint(16, (2, 8))
    for methods in ([], [DeadRows(), Dropout()]):
        model = transformers.GPT2LMHeadModel(config)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        sooner.boost(model, optimizer, "O0", methods=methods)
        steps.append((model, optimizer, []))
    for _ in range(500):
        for model, optimizer, seconds in steps:
            start = time.process_time()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            seconds.append(time.process_time() - start)
    without, ours = (statistics.fmean(seconds[20:]) for *_, seconds in steps)
    return {"step_seconds": without, "extra_seconds": ours - without}


def summary(measurements: dict[str, Any]) -> str:
    rows = []
    for name, workload in WORKLOADS.items():
        for arm in ARMS:
            if own := measurements.get(f"steps/{name}/{arm}"):
                with_start = own["seconds"] + own["start_seconds"] / workload.run_length
                times = [f"{seconds:.2f}" for seconds in (own["seconds"], with_start)]
                rows.append([name, arm, *times, f"{own['live_share']:.0%}", round(own["peak_mib"])])
    headings = ["Step (s)", "With start-up spread over the run (s)", "Live", "Peak (MiB)"]
    return table(["Workload", "Arm", *headings], rows)
