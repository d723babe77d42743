"""The step time and the peak memory of each arm, and what autotuning adds to a run."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch

import sooner
from benchmarks.fine_tuning.examples import Batch, draw, flattened, padded
from benchmarks.fine_tuning.trainer import ARMS, Recipe, Trainer
from benchmarks.fine_tuning.workloads import WORKLOADS
from benchmarks.harness import peak_mebibytes, table
from benchmarks.peers import import_peer
from benchmarks.turns import Slot
from sooner.methods import DeadRows, Dropout

# For each workload: the steps that are timed, and the length of the run that they stand for.
LENGTHS = {"minilm": (24, 400), "lora": (6, 200)}
TURNS, _MOST_TUNING_STEPS = 6, 200


def _tokens(batches: list[Batch]) -> int:
    return sum(
        int(b["attention_mask"].sum()) if "attention_mask" in b else b["input_ids"].numel()
        for b in batches
    )


def measure(slot: Slot, name: str, arm: str, folder: Path, device: str) -> dict[str, Any]:
    """A step's time is scaled to a batch of average length, since few are timed."""
    with slot.taken() as next_turn:
        workload, (timed_steps, run_length) = WORKLOADS[name], LENGTHS[name]
        examples, size = workload.examples(folder, "train"), workload.batch_size
        collate = flattened if arm == "flattened" else padded
        drawn = draw(examples, size, timed_steps, 1, by_length=arm.startswith("grouped"))
        timed = list(map(collate, drawn))
        # No longer than the timed ones, so that every arm's peak memory is for the same batch.
        widest = max(batch["input_ids"].shape[1] for batch in timed)
        others = map(collate, draw(examples, size, _MOST_TUNING_STEPS, 2, by_length=False))
        others = [b for b in others if b["input_ids"].shape[1] <= widest]
        trainer, first, seconds = Trainer(name, Recipe(arm, run_length, 3e-4), 0, device), [], []
        for batch in (others := others if arm == "safe" else timed[:1]):
            first.append(trainer.step(batch))
            if arm == "safe" and trainer.run._runtime.tuner.is_settled:
                break
        for turn in range(1, slot.turns + 1):
            next_turn()
            seconds += map(trainer.step, timed[len(seconds) : turn * len(timed) // slot.turns])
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
    for name, (_, run_length) in LENGTHS.items():
        for arm in ARMS:
            if own := measurements.get(f"steps/{name}/{arm}"):
                with_start = own["seconds"] + own["start_seconds"] / run_length
                times = [f"{seconds:.2f}" for seconds in (own["seconds"], with_start)]
                rows.append([name, arm, *times, f"{own['live_share']:.0%}", round(own["peak_mib"])])
    headings = ["Step (s)", "With start-up spread over the run (s)", "Live", "Peak (MiB)"]
    return table(["Workload", "Arm", *headings], rows)
