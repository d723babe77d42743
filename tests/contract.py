"""The recipes of the contract suite, and a loop to train them in. Every method is enrolled."""

import torch
import torch.nn.functional as F
from networks import Hybrid
from support import AUTOTUNED, DEVICE, accumulating, manual, pinned

import sooner
from benchmarks.models import with_adapters
from sooner import methods as m

_FREEZE = {"param_groups": 4, "freeze_p": 0.3}
_EVERYTHING = {
    **manual(less_bn={}, grad_freeze=_FREEZE, grad_accumulation={"grad_accumulation_step": 2}),
    **pinned(bfloat16=True, channels_last=True, attention="matmul", fused_optimizer="fused"),
}
_FAST = {
    **accumulating(2),
    **pinned(channels_last=True, fused_optimizer="fused"),
    **{"initialisation": {}, "muon": {}, "averaging": {}, "schedule": {}},
    "resizing": {"until": 0.15},
    "progressive_freezing": {"start": 0.05},
}
# With this budget, the suite's runs of 12 steps pass through every size and a frozen prefix.
TOTAL_STEPS = 32

# name: (methods or config, optimizer). A method that is not named here gets its defaults.
RECIPES = {
    "none": (lambda: [], "sgd"),
    "fn_head": (lambda: [m.FNHead()], "adamw"),
    "grad_freeze": (lambda: [m.GradientFreezing(**_FREEZE)], "adamw"),
    "grad_freeze, per depth": (
        lambda: [m.GradientFreezing(4, 0, 0.0, optimizer_state="per_depth")],
        "sgd",
    ),
    "grad_accumulation": (lambda: [m.Accumulation(3)], "adamw"),
    "clip_norm": (lambda: [m.ClipNorm(0.1)], "sgd"),
    "bfloat16": (lambda: [m.Bfloat16(True)], "sgd"),
    "float32_convolutions": (
        lambda: [m.Bfloat16(True), m.Float32Convolutions(["blocks.1.conv1"])],
        "sgd",
    ),
    "attention": (lambda: [m.Attention("matmul")], "adamw"),
    "fused_optimizer": (lambda: [m.FusedOptimizer("fused")], "adamw"),
    "muon": (lambda: [m.Muon(0.01)], "sgd"),
    "muon, in AdamW": (lambda: [m.Muon()], "adamw"),
    "soap": (lambda: [m.Soap()], "adamw"),
    "resizing": (lambda: [m.Resizing(until=0.25)], "sgd"),
    "progressive_freezing": (lambda: [m.ProgressiveFreezing(start=0.1)], "adamw"),
    "polora": (lambda: [m.PoLoRA()], "adamw"),
    "norm_tuning": (lambda: [m.NormTuning(factor=2)], "adamw"),
    "short_momentum": (lambda: [m.ShortMomentum()], "adamw"),
    "loss_scale_group": (lambda: [m.LossScaleGroups(3)], "sgd"),
    "fast": (_FAST, "sgd"),
    "LARS": (lambda: [], "lars"),
    "everything": (_EVERYTHING, "sgd"),
    "everything with LARS": (_EVERYTHING, "lars"),
    "safe, autotuned": ({}, "adamw"),
    # Adam would blow a last bit that differs between two runs up to a tenth of their steps.
    "bfloat16, untimed": (lambda: [m.Bfloat16("untimed")], "sgd"),
    # Pinned, since the automatic choice avoids this model's narrow shortcut.
    "compile": (lambda: [m.Compile(True)], "sgd"),
}
# These need several nodes, a closure or a folder, and have suites of their own.
TESTED_APART = {"adasum", "dim_reduce", "snapshots"}
# These must stay out of the way. On CUDA, the suite asks for deterministic algorithms.
IDLE = {
    "cudnn_autotune",
    *("loader", "frozen_weights", "frozen_prefix", "kept_activations", "lookups"),
    *("dead_rows", "adapters", "embedding_tables"),
    *(("tf32", "cuda_graphs") if DEVICE == "cpu" else ("allocator", "dropout", "im2col", "onednn")),
}


def _by_default(kind):
    return lambda: [kind("untimed") if kind in AUTOTUNED else kind()], "sgd"


RECIPES |= {
    name: _by_default(kind)
    for name, kind in m.REGISTRY.items()
    if name not in RECIPES.keys() | TESTED_APART
}
# Autotuning may choose differently from one run to the next.
REPEATABLE = [name for name in RECIPES if name != "safe, autotuned"]


def use_cheap_compiler(patch=setattr):
    """The same tracing and autograd as Inductor's, without its minute of code generation."""
    real = torch.compile
    patch(
        torch, "compile", lambda function, **options: real(function, backend="aot_eager", **options)
    )


def make_optimizer(kind, model, **options):
    if kind == "adamw":
        return torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01, **options)
    return sooner.LARS(sgd, coefficient=0.1) if kind == "lars" else sgd


def batch(index, size=4):
    generator = torch.Generator().manual_seed(index)
    x = torch.randn(size, 3, 8, 8, generator=generator)
    return x.to(DEVICE), torch.randint(5, (size,), generator=generator).to(DEVICE)


class Loop:
    def __init__(self, recipe, *, seed=0, schedule=None, scaler=None, model=None, **options):
        what, kind = RECIPES[recipe]
        torch.manual_seed(0)
        # float16 leaves attention alone, and narrow products.
        model = model or Hybrid(16 if recipe == "float16" else 8)
        self.model = self.forward = (with_adapters(model, 2) if recipe == "polora" else model).to(
            DEVICE
        )
        self.optimizer = make_optimizer(kind, self.model, **options)
        self.scaler, self.scheduler = scaler, None
        if schedule == "before":
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        arguments = {"level": "O0", "methods": what()} if callable(what) else {"config": what}
        self.run = sooner.boost(
            self.model, self.optimizer, seed=seed, total_steps=TOTAL_STEPS, **arguments
        )
        if schedule == "after":
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)

    def step(self, x, y, poison=1.0):
        loss = F.cross_entropy(self.forward(x), y) * poison
        if self.scaler:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            loss.backward()
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler and self.run.updated:
            self.scheduler.step()

    def train(self, indices):
        for index in indices:
            torch.manual_seed(index)
            self.step(*batch(index))
        return self
