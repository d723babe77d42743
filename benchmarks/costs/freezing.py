"""What freezing saves: FLOPs and activation memory at each depth, and O1's mean step time."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import sooner
from benchmarks.harness import Options, Results, in_new_process, table
from benchmarks.peers import import_peer
from sooner.demo.resnet import ResNet
from sooner.methods import GradientFreezing

Loss = Callable[[nn.Module], Tensor]


def tied_gpt2(layers: int = 6, **settings: Any) -> nn.Module:
    """With eager attention, because the FLOP counter does not know the CPU's fused kernel."""
    transformers = import_peer("transformers")
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_head": 4, "n_layer": layers}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = transformers.GPT2Config(
        **sizes, **tokens, **{"attn_implementation": "eager", **settings}
    )
    return transformers.GPT2LMHeadModel(config)


def _pass_costs(model: nn.Module, loss: Loss) -> dict[str, Any]:
    """The FLOPs and saved tensors of one pass, and how far both had come around each layer."""
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    saved: list[Tensor] = []
    spans: dict[str, list[tuple[int, int]]] = {}

    def pack(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() not in weights:
            saved.append(tensor.detach())
        return tensor.detach()

    def totals() -> tuple[int, int]:
        return counter.get_total_flops(), len(saved)

    handles = [
        register(lambda *_, name=name: spans.setdefault(name, []).append(totals()))
        for name, module in model.named_modules()
        if hasattr(module, "weight")
        for register in (module.register_forward_pre_hook, module.register_forward_hook)
    ]
    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            value = loss(model)
        forward = counter.get_total_flops()
        value.backward()
    for handle in handles:
        handle.remove()
    backward = counter.get_total_flops() - forward
    return {"forward": forward, "backward": backward, "saved": saved, "spans": spans}


def _bytes(tensors: list[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def costs_by_depth(model: nn.Module, loss: Loss, groups: int) -> list[dict[str, float]]:
    """Each depth's costs, and those of its trained layers alone, as shares of a full step's.

    The latter come from an unboosted copy: everything from the first trained layer on, whose
    backward pass takes twice its forward FLOPs, less that first layer's input gradient.
    """
    full = _pass_costs(copy.deepcopy(model), loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # This schedule takes the depths in turn, starting with 0.
    freezing = GradientFreezing(groups, freeze_type=0, freeze_p=1 / groups)
    run = sooner.boost(model, optimizer, "O0", methods=[freezing])
    loss(model).backward()
    rows = []
    for _ in range(1, groups):
        optimizer.step()
        optimizer.zero_grad()
        frozen = _pass_costs(model, loss)
        first = next(n for n in full["spans"] if model.get_submodule(n).weight.grad is not None)
        (flops_before, saved_before), (flops_after, _) = full["spans"][first][:2]
        alone = 2 * (full["forward"] - flops_before) - (flops_after - flops_before)
        rows.append(
            {
                "flops": frozen["backward"] / full["backward"],
                "flops_alone": alone / full["backward"],
                "memory": _bytes(frozen["saved"]) / _bytes(full["saved"]),
                "memory_alone": _bytes(full["saved"][saved_before:]) / _bytes(full["saved"]),
            }
        )
    run.remove()
    return rows


def _costs() -> dict[str, list[dict[str, float]]]:
    images, tokens = torch.randn(8, 3, 32, 32), torch.randint(256, (4, 64))
    return {
        "ResNet-20": costs_by_depth(ResNet(), lambda m: m(images).sum(), 10),
        "GPT-2, tied": costs_by_depth(tied_gpt2(), lambda m: m(tokens, labels=tokens).loss, 6),
    }


def run(results: Results, options: Options) -> str:
    costs = results.measure("freezing/costs", in_new_process, _costs)
    cost_rows = [
        [name, depth, *(f"{share:.1%}" for share in row.values())]
        for name, rows in costs.items()
        for depth, row in enumerate(rows, start=1)
        if depth in (1, (len(rows) + 1) // 2, len(rows))
    ]
    headings = ["Backward FLOPs", "of trained layers", "Activations", "of trained layers"]
    return table(["Model", "Depth", *headings], cost_rows)
