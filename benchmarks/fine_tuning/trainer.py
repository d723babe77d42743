"""The arms: each builds a workload's model and optimizer in its own way, and takes steps."""

import contextlib
import ctypes
from typing import NamedTuple

import torch

import sooner
from benchmarks.fine_tuning.examples import Batch
from benchmarks.fine_tuning.workloads import WORKLOADS, lora_by_unsloth
from benchmarks.harness import clock
from sooner.hardware.devices import has_native_bfloat16

ARMS = ("plain", "tuned", "tuned, compiled", "grouped", "grouped, compiled", "flattened")
ARMS += ("safe", "safe, pinned", "fast", "fast, polora", "unsloth")
_PINS = {"dead_rows": True, "allocator": True, "fused_optimizer": "fused", "compile": False}
_PINS |= {"attention": "default", "dropout": False}
_CONFIGS = {
    "safe, pinned": {name: {"use": use} for name, use in _PINS.items()},
    "fast, polora": {"polora": {}},
}


class Recipe(NamedTuple):
    arm: str
    steps: int
    learning_rate: float
    # For the workload's `second_group`.
    second_learning_rate: float | None = None


class Trainer:
    """The expert's arms, "grouped" and "flattened", are tuned and also set the allocator."""

    def __init__(self, name: str, recipe: Recipe, seed: int, device: str) -> None:
        workload, arm, self.device = WORKLOADS[name], recipe.arm, device
        level = arm.partition(",")[0]
        is_tuned = level not in ("plain", "safe", "fast")
        torch.manual_seed(seed)
        build = lora_by_unsloth if arm == "unsloth" else workload.model
        self.model = self.forward = build().to(device).train()
        trained = {key: p for key, p in self.model.named_parameters() if p.requires_grad}
        groups = []
        if recipe.second_learning_rate:
            second = [trained.pop(key) for key in list(trained) if workload.second_group in key]
            groups = [{"params": second, "lr": recipe.second_learning_rate}]
        groups = [{"params": list(trained.values())}, *groups]
        self.optimizer = torch.optim.AdamW(groups, recipe.learning_rate, fused=is_tuned or None)
        self.is_lowered = is_tuned and has_native_bfloat16(torch.device(device))
        if arm.endswith("compiled"):
            self.forward = torch.compile(self.model, dynamic=True)
        if arm.startswith(("grouped", "flattened")):
            for threshold, size in ((-3, 1 << 30), (-1, 2**31 - 1)):  # glibc's mmap and trim
                ctypes.CDLL(None).mallopt(threshold, size)
        self.run, start = None, clock(device)
        if level in ("safe", "fast"):
            config = _CONFIGS.get(arm, {})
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
            loss = self.forward(**batch)["loss"]
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return clock(self.device) - start
