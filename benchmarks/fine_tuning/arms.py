"""The arms: each sets a workload's model and optimizer up in its own way, in its own process."""

import ctypes
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fine_tuning.workloads import Workload, lora_by_unsloth
from sooner.functional import matmul_attention
from sooner.functional.dropout import dropout
from sooner.hardware.devices import has_native_bfloat16
from sooner.transforms.dropout import LEAST_ELEMENTS

# "lowered-safe" boosts a loop that has autocast, and that loads frozen weights in 16 bits.
LEVELS = {"safe": "safe", "lowered-safe": "safe", "fast": "fast"}
# The experts differ in their batches. The last keeps torch's own attention kernel.
EXPERTS = ("padded", "grouped", "flattened", "fused-attention")
# These get autocast and a fused optimizer, and otherwise run as their makers ship them.
PEERS = ("padding-free", "unsloth")
ARMS = ("plain", *EXPERTS, *PEERS, *LEVELS)
_torch_dropout, _torch_attention = F.dropout, F.scaled_dot_product_attention


class Recipe(NamedTuple):
    arm: str
    steps: int
    learning_rate: float
    # For the workload's `second_group`.
    second_learning_rate: float | None = None


def is_lowered(arm: str, device: str) -> bool:
    return arm in (*EXPERTS, *PEERS, "lowered-safe") and has_native_bfloat16(torch.device(device))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    is_large = training and 0 < p < 1 and input.numel() >= LEAST_ELEMENTS
    return (dropout if is_large else _torch_dropout)(input, p, training, inplace)


def _float32_attention(*tensors: Tensor, dropout_p: float = 0.0, **options: Any) -> Tensor:
    attend = matmul_attention if dropout_p else _torch_attention
    return attend(*tensors, dropout_p=dropout_p, **options)


def _tune_cpu(arm: str) -> None:
    """The expert calls the kernels that "safe" would pick, with no wrapper around them."""
    for threshold, size in ((-3, 1 << 30), (-1, 2**31 - 1)):  # glibc's mmap and trim
        ctypes.CDLL(None).mallopt(threshold, size)
    F.dropout = _dropout
    if arm != "fused-attention":
        lowered = is_lowered(arm, "cpu")
        F.scaled_dot_product_attention = matmul_attention if lowered else _float32_attention


def set_up(workload: Workload, recipe: Recipe, device: str) -> tuple[nn.Module, Any]:
    arm = recipe.arm
    build = lora_by_unsloth if arm == "unsloth" else workload.model
    # It is loaded in 16 bits, so that no float32 copy counts towards its peak memory.
    is_narrow = workload.has_frozen_base and is_lowered(arm, device)
    model = (build(torch.bfloat16) if is_narrow else build()).to(device).train()
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    groups = []
    if recipe.second_learning_rate:
        second = [trained.pop(key) for key in list(trained) if workload.second_group in key]
        groups = [{"params": second, "lr": recipe.second_learning_rate}]
    groups = [{"params": list(trained.values())}, *groups]
    if arm in EXPERTS and device == "cpu":
        _tune_cpu(arm)
    is_fused = arm in (*EXPERTS, *PEERS)
    return model, torch.optim.AdamW(groups, recipe.learning_rate, fused=is_fused or None)
