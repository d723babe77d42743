"""Runs before a measured script, plain or boosted, and notes when each optimizer steps."""

import atexit
import collections
import json
import os
import sys
import time

_steps = collections.defaultdict(list)


def _observe() -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda own, *_: _steps[id(own)].append(time.time()))
    # torchvision's compiled operators do not load beside a CPU-only torch, yet it needs two names.
    if os.environ.get("DEFINE_TORCHVISION_OPERATORS"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


@atexit.register
def _save() -> None:
    if _steps:
        with open(os.environ["STEP_TIMES"], "w") as file:
            json.dump(max(_steps.values(), key=len), file)


if sys.orig_argv[1:3] != ["-m", "sooner"]:  # that process only starts the script
    _observe()
