"""Random faults in many short jobs, each compared with its unbroken run.

    python tests/soak.py RECORD.json [--faults 1000] [--seconds 100]

The record is saved after every job, and a later call goes on from it.
"""

import argparse
import itertools
import json
import math
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import whole_loop
from chaos import fault
from support import assert_same

FAULTS_A_JOB = 25
KINDS = ("same size", "resumed on other sizes", "same size", "nodes come and go") * 2 + ("FSDP2",)

_PHASES = ("forward", "backward", "commit", "update", "tail", "validation", "validated")
_HARMLESS = [("forward", "nan"), ("backward", "error")]
_NEED_A_REPLICA = [
    *((phase, "kill") for phase in _PHASES),
    *(("forward", "kill_soon"), ("validation", "exit"), ("backward", "device_error")),
    *(("forward", "flip_weight"), ("tail", "flip_state"), ("validation", "kill")),
]
_SIGNALS = [("forward", "sigterm"), ("validation", "sigterm"), ("backward", "sigint")]
_WAYS_OUT = [
    *_SIGNALS,
    *(("tail", "error"), ("validation", "error"), ("validation", "quit")),
    ("validated", "break_out"),
]
_LOST_KEEPER = [("forward", "kill_keeper"), ("validation", "kill_keeper")]
_LOST_NODE = [
    *((phase, "lose_node") for phase in ("forward", "commit", "update", "validation")),
    *(("forward", "drain_node"), ("validation", "silence_node")),
]


def _layout(kind, chance, before):
    """The number of workers, and how many of them hold the same state."""
    if kind == "same size" and before:
        return before
    layouts = [(size, size) for size in ((1, 2, 3, 4) if before else (2, 3, 4))]
    if kind == "FSDP2":
        layouts = [(2, 1), (3, 1), (4, 1), (4, 2), (4, 2), (4, 2)]
    return chance.choice([layout for layout in layouts if layout != before])


def _draw(kind, chance):
    """The faults, and the layout of each launch. All launches but the last end in a way out."""
    layouts, faults = [_layout(kind, chance, None)], []
    size, replicas = layouts[0]
    for step in range(2, 2 + 3 * FAULTS_A_JOB, 3):
        rank, is_change = chance.randrange(size), chance.random() < (0.5 if replicas == 1 else 0.25)
        if kind == "nodes come and go" and (is_change or chance.random() < 0.3):
            grows = size == 1 or (size < 4 and chance.random() < 0.5)
            choices = [("forward", "add_node")] if grows else _LOST_NODE
            size = replicas = size + (1 if grows else -1)
        elif is_change:
            # Without a second copy, a rank that leaves alone takes its shard with it.
            is_whole = kind != "FSDP2"
            choices = _WAYS_OUT + _LOST_KEEPER * (size > 1) if is_whole else _SIGNALS
            layouts.append(_layout(kind, chance, layouts[-1]))
            size, replicas = layouts[-1]
        elif replicas > 1 and chance.random() < 0.02:
            choices = [("backward", "freeze"), ("validation", "freeze")]
        else:
            choices = _HARMLESS + _NEED_A_REPLICA * (replicas > 1)
            choices = choices[:1] if replicas == 1 < size else choices
        faults.append(fault(rank, step, *chance.choice(choices)))
    return faults, layouts


def one_job(number, folder):
    chance, kind = random.Random(number), KINDS[number % len(KINDS)]
    faults, layouts = _draw(kind, chance)
    steps = 3 * FAULTS_A_JOB + 5
    plan = {
        "steps": steps,
        "noisy": kind == "same size",
        "stream": kind == "same size" and chance.random() < 0.3,
        "validation": chance.choice(["inside", "outside"]),
        "job": {"every": 20},
        "launch": {"heartbeat_timeout": 3, "timeout": 60},
        "patience": 300,
    }
    if kind != "FSDP2":
        # A restart does not repeat what followed a commit, so "tail" avoids the faults' steps.
        place = chance.choice(["top", "tail"])
        plan["unfreeze"] = (
            3 * chance.randrange(2, FAULTS_A_JOB) + (2 if place == "top" else 1),
            place,
        )

    def launch(name, layout, **more):
        mesh = {"mesh_replicas": layout[1]} if kind == "FSDP2" else {}
        return whole_loop.run(folder / name, layout[0], **plan, **mesh, **more)

    expected, broken, starts = launch("unbroken", layouts[0]).results(), folder / "broken", []
    for index, layout in enumerate(layouts):
        if kind == "nodes come and go":
            outcome = whole_loop.run_on_nodes(broken, layout[0], faults=faults, **plan)
        else:
            starts += [whole_loop.highest_commit(broken)] * (index > 0)
            outcome = launch("broken", layout, faults=faults, launch_number=index)
    results = outcome.results()
    assert len(list(broken.glob("fault-*"))) == len(faults), outcome.stderr()
    # A job that went back to a checkpoint, or resumed too early, shows here.
    assert [event["step"] for event in outcome.events("resume")] == starts, outcome.stderr()
    whole_loop.assert_each_sample_once_an_epoch(broken, steps)
    weights = results[0]["weights"]
    if kind == "same size":
        assert_same(results, expected)
    torch.testing.assert_close(weights, expected[0]["weights"], atol=1e-5, rtol=0)
    return {
        "kind": kind,
        "faults": Counter(f"{f['kind']} in {f['phase']}" for f in faults),
        "restarts": len(starts),
        "changes of size": len(outcome.events("resize")),
        "largest difference": max(
            (weights[name] - weight).abs().max().item()
            for name, weight in expected[0]["weights"].items()
        ),
    }


def soak(record, faults, seconds=math.inf):
    jobs = json.loads(record.read_text())["measurements"]["jobs"] if record.exists() else []
    deadline = time.monotonic() + seconds
    for number in itertools.count(len(jobs)):
        if number * FAULTS_A_JOB >= faults or time.monotonic() > deadline:
            return jobs
        folder = Path(tempfile.mkdtemp(prefix="soak-"))
        print(f"Job {number}, in {folder}", flush=True)
        jobs.append(one_job(number, folder))
        shutil.rmtree(folder)
        lines = ",\n".join(map(json.dumps, jobs))
        measurements = f'{{"jobs": [\n{lines}\n]}}'
        record.write_text(f'{{"torch": "{torch.__version__}", "measurements": {measurements}}}\n')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no job after these")
    done = soak(**vars(parser.parse_args()))
    print(f"{len(done) * FAULTS_A_JOB} faults in {len(done)} jobs, and no committed step was lost.")
