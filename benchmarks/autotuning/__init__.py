"""What autotuning costs beside the same choices pinned by hand."""

import statistics
from typing import Any

from benchmarks.autotuning import costs, steady
from benchmarks.harness import Options, Results, in_new_process, table


def _ratio(pairs: list[dict[str, Any]]) -> str:
    ratios = [pair["autotuned"] / pair["pinned"] for pair in pairs]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f} in {len(pairs)} pairs)" * (len(pairs) > 1)
    seconds = statistics.median(pair["pinned"] for pair in pairs)
    return f"{statistics.median(ratios):.2f}× the pinned run's {seconds:.1f} s{spread}"


def run(results: Results, options: Options) -> str:
    def measure(key: str, function: Any, *args: Any) -> Any:
        return results.measure(f"autotuning/{key}", function, *args, options)

    rows = []
    for name, steps, repeats, is_noisy in (("ResNet-20", 40, 3, False), ("ResNet-20", 40, 3, True)):
        steps, repeats = (12, 1) if options.quick else (steps, repeats)
        pins = measure(f"{name}/choices", in_new_process, costs.settled_choices, name, steps)
        pairs = [
            measure(f"{name}/{is_noisy}/{index}", costs.beside_pinned, name, steps, pins, is_noisy)
            for index in range(repeats)
        ]
        label = f"{steps} steps of {name}{', with a noisy neighbour' * is_noisy}"
        rows.append([label, _ratio(pairs)])
    plain, safe = (
        measure(f"BERT-large/first step/{arm}", in_new_process, costs.first_step, "BERT-large", arm)
        for arm in ("plain", "safe")
    )
    figures = (
        f"{safe['seconds'] / plain['seconds']:.2f}× plain's {plain['seconds']:.1f} s; "
        f"peak memory {safe['peak_mib'] / plain['peak_mib']:.2f}×"
    )
    rows.append([f"First step of BERT-large, {plain['parameters'] / 1e6:.0f}M weights", figures])
    for name in steady.NETWORKS:
        found = measure(f"own work/{name}", in_new_process, steady.own_work, name)
        added = f"{1e3 * found['added']:.2f} ms on a step of {1e3 * found['step']:.1f} ms"
        rows.append([f"Own work in a steady step, {found['modules']} modules, {name}", added])
    for name in ("ResNet-20", "GPT"):
        share = measure(f"lowered/{name}", in_new_process, steady.lowered_share, name)
        rows.append([f"Arithmetic of {name}'s products that runs in bfloat16", f"{share:.1%}"])
    return table(["Question", "Measured"], rows)
