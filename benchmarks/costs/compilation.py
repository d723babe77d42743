"""Compiling a 12-block transformer by block and whole: what it costs, and what a step gains.

    python -m benchmarks.costs.compilation

Times are processor seconds on one thread, the C++ compiler's included.
"""

import argparse
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._inductor.utils import fresh_cache

import sooner
from benchmarks.harness import Results, describe_machine, in_new_process, table
from benchmarks.models import loss_of
from benchmarks.peers import import_peer
from sooner.methods import Allocator, Compile

_SIZES = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 12, "num_attention_heads": 4}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
_BATCH = (16, 128)
ARMS = {"eager": False, "blocks": "blocks", "whole": True}


def gpt2() -> nn.Module:
    transformers = import_peer("transformers")
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(use_cache=False, **_SIZES, **no_dropout)
    return transformers.GPT2LMHeadModel(config)


class _Switched(Compile):
    """It is turned on from outside, so the runtime must keep watching while it is off."""

    idle_updates = 0


def _seconds(action: Callable[[], Any]) -> float:
    def now() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    start = now()
    action()
    return now() - start


def _steps(model: nn.Module, tokens: torch.Tensor) -> dict[str, Callable[[], None]]:
    """The arms share one model, and keep their memory, so that neither blurs the difference."""
    torch.set_num_threads(1)
    optimizer, method = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), _Switched("blocks")
    sooner.boost(model, optimizer, "O0", methods=[Allocator(True), method])
    with torch.compiler.set_stance("force_eager"):
        model(tokens)  # so that the blocks are found

    def step(way: Any) -> None:
        method.settle(way, "")
        loss_of(model(tokens), tokens.roll(-1, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if method.failure:
            raise RuntimeError(method.failure)

    return {arm: functools.partial(step, way) for arm, way in ARMS.items()}


def cost(seed: int) -> dict[str, float]:
    """Each from an empty cache. Blocks come first, and bear whatever else torch does only once."""
    torch.manual_seed(seed)
    steps = _steps(gpt2(), torch.randint(256, _BATCH))
    with fresh_cache():
        found = {"start_up": _seconds(lambda: torch.compile(torch.sin)(torch.ones(64)))}
    for arm in ("blocks", "whole"):
        with fresh_cache():
            found[arm] = _seconds(steps[arm]) - _seconds(steps[arm])
    return found


def gains(seeds: list[int], rounds: int) -> dict[int, list[dict[str, float]]]:
    """The seconds of each arm's step, in rounds that go through every order of the arms."""
    model, tokens, found = gpt2(), torch.randint(256, _BATCH), {}
    steps = _steps(model, tokens)
    for step in steps.values():
        step()
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in seeds:
            torch.manual_seed(seed)
            model.load_state_dict(gpt2().state_dict())
            tokens.random_(256)
            orders = itertools.islice(itertools.cycle(itertools.permutations(ARMS)), rounds)
            found[seed] = [{arm: _seconds(steps[arm]) for arm in order} for order in orders]
    return found


def summary(measurements: dict[str, Any]) -> str:
    def row(label: str, pairs: list[tuple[float, float]], form: str) -> list[str]:
        columns = (*zip(*pairs, strict=True), [blocks / whole for whole, blocks in pairs])
        spreads = (
            f"{statistics.fmean(values):{f}}"
            + f" ({min(values):{f}} to {max(values):{f}})" * (len(values) > 1)
            for values, f in zip(columns, (form, form, ".0%"), strict=True)
        )
        return [label, *spreads]

    def saved(arm: str, rounds: list[dict[str, float]]) -> float:
        return statistics.median(1 - seconds[arm] / seconds["eager"] for seconds in rounds)

    rows = []
    if costs := [found for key, found in measurements.items() if key.startswith("cost/")]:
        rows.append(row("Seconds to compile", [(c["whole"], c["blocks"]) for c in costs], ".0f"))
        totals = [(c["whole"] + c["start_up"], c["blocks"] + c["start_up"]) for c in costs]
        rows.append(row("The same, with Inductor's start-up", totals, ".0f"))
    if runs := measurements.get("gains", {}).values():
        shares = [(saved("whole", rounds), saved("blocks", rounds)) for rounds in runs]
        rows.append(row("Saved of an eager step", shares, ".1%"))
    return table(["", "Whole", "Blocks", "Blocks over whole"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.costs.compilation", description=__doc__)
    parser.add_argument("--only", choices=("cost", "gains"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/scratch/compilation.json"))
    arguments = parser.parse_args()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # so that its time is this process's
    results = Results(arguments.out, {**describe_machine("cpu"), "threads": 1})
    for seed in arguments.seeds if arguments.only != "gains" else ():
        results.measure(f"cost/{seed}", in_new_process, cost, seed)
    if arguments.only != "cost":
        results.measure("gains", gains, arguments.seeds, arguments.rounds)
    print(summary(results.measurements))


if __name__ == "__main__":
    main()
